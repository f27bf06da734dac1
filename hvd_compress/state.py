"""What one rank remembers about each tensor, by name, and how ranks' memories are merged."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .kernels import Array
from .kernels.arrays import to_host

FIELDS = ("residual", "momentum", "decay", "factor")
_SHARD = "shard@"
_SCALARS: dict[str, Any] = {"step": int, "rank": int, "ranks": int, "scale": float, "unit": float}


@dataclasses.dataclass
class TensorState:
    """Arrays are flat float32, under a name from FIELDS."""

    shape: tuple[int, ...]
    step: int = 0  # finite steps so far
    rank: int = 0  # whose state this is
    ranks: int = 0  # and among how many; 0 before the first step
    scale: float = 1.0  # the loss scale that the momentum is in
    unit: float = 1.0  # what 1 in the residuals is worth: learning rate, or 1, over loss scale
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: The sharded exchange's second residual, by offset, for the pieces that this rank serves.
    shards: dict[int, Array] = dataclasses.field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def belongs_to(self, rank: int, ranks: int) -> bool:
        """Whether this rank may use the state as it is. Before the first step, any may."""
        return self.ranks == 0 or (self.rank, self.ranks) == (rank, ranks)

    def items(self) -> Iterator[tuple[str, Array]]:
        yield from self.arrays.items()
        yield from ((f"{_SHARD}{offset}", piece) for offset, piece in self.shards.items())

    def describe(self) -> dict[str, Any]:
        """All but the values, in JSON's types."""
        scalars = {name: getattr(self, name) for name in _SCALARS}
        lengths = {name: len(array) for name, array in self.items()}
        return {"shape": list(self.shape), **scalars, "lengths": lengths}

    @classmethod
    def restore(cls, described: Mapping[str, Any], arrays: Mapping[str, Any]) -> TensorState:
        """The inverse of `describe` and `items`. It copies the arrays."""
        state = cls(
            tuple(map(int, described["shape"])),
            **{name: kind(described[name]) for name, kind in _SCALARS.items()},
        )
        for name, length in described["lengths"].items():
            array = np.array(arrays[name], np.float32)
            if name.startswith(_SHARD):
                offset = int(name[len(_SHARD) :])
                state.shards[offset], fits = array, 0 <= offset <= state.size - length
            else:
                state.arrays[name] = array
                fits = name == "factor" or (name in FIELDS and length == state.size)
            if not fits or array.shape != (length,):
                raise ValueError(f"its {name} does not fit a tensor of shape {state.shape}")
        return state


class Store:
    """The state of one compressor on one rank."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorState] = {}
        #: What `Auto` has decided, by the name of each optimizer's first tensor.
        self.decisions: dict[str, Any] = {}
        #: The shapes of the tensors that front ends have announced.
        self.declared: dict[str, tuple[int, ...]] = {}
        #: Rises when `tensors` is replaced, so that engines let go of the old arrays.
        self.version = 0

    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Announce tensors. State that was loaded ahead of them must be theirs."""
        waiting = {key: s.shape for key, s in self.tensors.items() if key not in self.declared}
        new = {key: shape for key, shape in shapes.items() if key not in self.declared}
        if waiting:
            _require_same(new, {key: waiting[key] for key in new if key in waiting})
        for key, shape in new.items():
            self.tensors.setdefault(key, TensorState(shape))
        self.declared.update(new)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse stored state whose tensors are not the announced ones."""
        if self.declared and shapes:
            _require_same(self.declared, shapes)

    def replace(self, tensors: Mapping[str, TensorState], decisions: Mapping[str, Any]) -> None:
        fresh = {key: TensorState(shape) for key, shape in self.declared.items()}
        self.tensors, self.decisions = {**fresh, **tensors}, copy.deepcopy(dict(decisions))
        self.version += 1

    def snapshot(self) -> dict[str, Any]:
        tensors = {
            key: {**s.describe(), "arrays": {name: to_host(a).copy() for name, a in s.items()}}
            for key, s in self.tensors.items()
        }
        return {"tensors": tensors, "decisions": copy.deepcopy(self.decisions)}


def read_snapshot(snapshot: Mapping[str, Any]) -> dict[str, TensorState]:
    return {key: TensorState.restore(s, s["arrays"]) for key, s in snapshot["tensors"].items()}


def _require_same(model: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    for key in (*model, *stored):
        if model.get(key) != stored.get(key):
            here, there = (
                f"has shape {s[key]}" if key in s else "is absent" for s in (model, stored)
            )
            raise ValueError(
                f"the compressor state is of another model: {key!r} {here} in this model but "
                f"{there} in the state. Load state that was saved with this model, after making "
                "the same optimizers in the same order."
            )


def in_place(described: Sequence[Mapping[str, Any]], ranks: int) -> bool:
    """Whether these states of one tensor, in rank order, can be used as they are."""
    if not any(state["ranks"] for state in described):
        return len(described) == ranks
    return [(s["rank"], s["ranks"], s["step"]) for s in described] == [
        (rank, ranks, described[0]["step"]) for rank in range(ranks)
    ]


class Merge:
    """Turns the states of one tensor into one that any number of ranks can each take.

    The sum of every old rank's `share` keeps the pending mean residual and the mean momentum.
    Counters and the arrays that are equal on all ranks come from the first rank with state.
    """

    def __init__(self, described: Sequence[Mapping[str, Any]]) -> None:
        holders: dict[tuple[int, int], int] = {}
        for index, state in enumerate(described):
            if state["ranks"]:
                holders.setdefault((state["rank"], state["ranks"]), index)
        self._holders = list(holders.values())
        self._first = described[self._holders[0] if holders else 0]
        size = math.prod(self._first["shape"])
        self.lengths = {n: length for n, length in self._first["lengths"].items() if n in FIELDS}
        if any(name not in FIELDS[1:] for state in described for name in state["lengths"]):
            self.lengths["residual"] = size

    def share(self, index: int, state: TensorState, name: str) -> np.ndarray:
        share = np.zeros(self.lengths[name], np.float32)
        if index not in self._holders:
            return share
        own = to_host(state.arrays[name]) if name in state.arrays else share
        if name == "residual":
            share += own / state.ranks
            for offset, piece in state.shards.items():
                share[offset : offset + len(piece)] += to_host(piece)
            return share * (state.unit / self._first["unit"])
        if name == "momentum":
            return own * (self._first["scale"] / state.scale / len(self._holders))
        return own if index == self._holders[0] else share

    def result(self, sums: Mapping[str, np.ndarray], rank: int, ranks: int) -> TensorState:
        owner = {"rank": rank, "ranks": ranks} if self._holders else {}
        return TensorState.restore({**self._first, **owner, "lengths": self.lengths}, sums)
