"""What one rank remembers about each tensor, by name."""

from __future__ import annotations

import copy
import dataclasses
import math
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np

from ..kernels import Array, scaled_sides
from ..kernels.arrays import to_host
from ..transport.topology import Levels
from .habits import Habits
from .names import name_in, renumbered, unwrapped
from .sharding import Sharding
from .trails import Trails

#: All of a tensor's state but the values, in JSON's types. docs/formats.md lists the fields.
Description = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]

#: Of checkpoints and `state_dict()`. Each format adds fields to the one before.
STATE_VERSION = 5
FIELDS = ("residual", "momentum", "decay", "factor", "postponed")
#: What ranks have learnt from their common means. It must be equal on all, and can be learnt again.
LEARNT = ("squares", "silent")
#: The only shard of a model that is not sharded.
WHOLE = (0, 1)
#: The kinds of residual that cover a piece of a tensor: that of the sharded exchange's second
#: stage, and with two levels that of the host's mean. Their arrays are called `kind@offset`.
PIECES = ("shard", "part")
_SCALARS: dict[str, type] = {"step": int, "rank": int, "ranks": int, "scale": float}


@dataclasses.dataclass
class TensorState:
    """Arrays are flat float32, under a name from FIELDS."""

    shape: tuple[int, ...]
    step: int = 0  # finite steps so far
    rank: int = 0  # whose state this is
    ranks: int = 0  # and among how many; 0 before the first step
    scale: float = 1.0  # the loss scale that the momentum is in
    residual_unit: float = 1.0  # what 1 in them is worth: learning rate, or 1, over loss scale
    #: False if it comes from a format before 3, whose `scale` was 1 under a scaler that it missed.
    knows_scale: bool = True
    habits: Habits = dataclasses.field(default_factory=Habits)
    #: From a load until the next step: the mark of the weight that this state was saved with, and
    #: whether the weight here has been seen to have that mark.
    mark: str = ""
    recognised: bool = False
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    #: Under a name from LEARNT. These stay in host memory.
    learnt: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: For each of PIECES, the residuals of the pieces that this rank encodes, by offset.
    pieces: dict[str, dict[int, Array]] = dataclasses.field(
        default_factory=lambda: {kind: {} for kind in PIECES}
    )
    #: The hosts that those were made on, unless the exchange was flat.
    levels: Levels | None = None
    #: Where a step writes the new momentum, which counts only once the step is committed.
    next_momentum: Array | None = None
    #: The arenas whose tables hold the addresses of these arrays.
    fitted_by: object = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def items(self) -> Iterator[tuple[str, Array]]:
        yield from self.own_items()
        yield from self.learnt.items()

    def own_items(self) -> Iterator[tuple[str, Array]]:
        """All but what was learnt."""
        yield from self.arrays.items()
        for kind, held in self.pieces.items():
            yield from ((f"{kind}@{offset}", piece) for offset, piece in held.items())

    def residuals(self) -> list[Array]:
        return [array for name, array in self.own_items() if name not in FIELDS[1:]]

    def stored(self, others: Mapping[int, Array], mark: str) -> TensorState:
        """A view with this mark, in which these arrays replace those whose ids they have."""
        arrays = {name: others.get(id(array), array) for name, array in self.items()}
        return TensorState.restore({**self.describe(), "mark": mark}, arrays)

    def weight(self, kind: str) -> float:
        """What 1 in a piece's residual is worth in this rank's residual of the whole tensor."""
        if self.levels is None:
            return self.ranks
        return self.levels.widest * (self.levels.hosts if kind == "shard" else 1)

    def describe(self) -> dict[str, Any]:
        """All but the values, in JSON's types."""
        scalars = {name: getattr(self, name) for name in _SCALARS} | {"unit": self.residual_unit}
        lengths = {name: len(array) for name, array in self.items()}
        levels = {"levels": list(self.levels)} if self.levels else {}
        habits = {"habits": self.habits.describe()} if self.knows_scale else {}
        optional = {**habits, **levels, **({"mark": self.mark} if self.mark else {})}
        return {"shape": list(self.shape), **scalars, **optional, "lengths": lengths}

    @classmethod
    def restore(cls, described: Description, arrays: Mapping[str, Array]) -> TensorState:
        """The inverse of `describe` and `items`. It keeps the arrays themselves."""
        state = cls.check(described)
        for name, length in described["lengths"].items():
            if tuple(arrays[name].shape) != (length,):
                raise ValueError(f"its {name} does not fit a tensor of shape {state.shape}")
            kind, _, offset = name.partition("@")
            if offset:
                state.pieces[kind][int(offset)] = arrays[name]
            elif name in LEARNT:
                state.learnt[name] = to_host(arrays[name])
            else:
                state.arrays[name] = arrays[name]
        return state

    @classmethod
    def check(cls, described: Description) -> TensorState:
        """Refuse a description that no training could have left, or give a state with no arrays."""
        scalars = {name: kind(described[name]) for name, kind in _SCALARS.items()}
        state = cls(tuple(map(int, described["shape"])), **scalars)
        state.residual_unit, state.mark = float(described["unit"]), str(described.get("mark", ""))
        state.habits = Habits.restore(described.get("habits", {}))
        state.knows_scale = "habits" in described or state.scale != 1
        if "levels" in described:
            state.levels = Levels(*map(int, described["levels"]))
        valid = {
            "levels": state.levels is None or min(state.levels[:2]) > 1,
            "shape": min(state.shape, default=0) >= 0,
            "step": 0 <= state.step < 2**62,
            "rank": state.ranks == 0 or 0 <= state.rank < state.ranks,
            "scale": 0 < state.scale < math.inf,
            "unit": 0 < abs(state.residual_unit) < math.inf,
        }
        for name in valid:
            if not valid[name]:
                raise ValueError(f"a tensor's {name} cannot be {described[name]!r}")
        for name, length in described["lengths"].items():
            kind, _, offset = name.partition("@")
            if kind in PIECES and offset:
                fits = 0 <= int(offset) <= state.size - length
                fits &= kind == "shard" or state.levels is not None
            elif name == "squares":
                fits = length == sum(scaled_sides(state.shape))
            elif name == "silent":
                fits = length in (0, 2 * -(-state.size // 32))
            else:
                fits = name == "factor" or (name in FIELDS and length == state.size)
            if not (fits and isinstance(length, int) and length >= 0):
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
        #: The names of all weights that the models are known to have, trainable or not.
        self.model_names: set[str] = set()
        #: Whether the keys are names of the user's own, which need not be those of any model.
        self.literal = False
        #: Which shard of the weights the tensors are, and of how many.
        self.shard = WHOLE
        #: What all ranks hold, once the compressor serves a sharded model.
        self.sharding: Sharding | None = None
        #: The weights that this state has been trained with since it was loaded.
        self.trails = Trails()
        #: How often the state has been replaced.
        self.loads = 0

    def declare(self, shapes: Shapes) -> None:
        """Announce tensors. They take the state that was loaded ahead of them."""
        new = {key: shape for key, shape in shapes.items() if key not in self.declared}
        waiting = {key: s.shape for key, s in self.tensors.items() if key not in self.declared}
        keys = self._match(new, waiting)
        if new and waiting and not (keys or self.declared or self._knows_any(waiting)):
            raise _another_model(next(iter(new)), new, {})
        for stored, key in keys.items():
            self.tensors[key] = self.tensors.pop(stored)
        for key, shape in new.items():
            self.tensors.setdefault(key, TensorState(shape))
        self.declared.update(new)

    def forget(self, keys: Collection[str]) -> None:
        self.trails.forget(keys)
        for key in keys:
            self.tensors.pop(key, None)
            self.declared.pop(key, None)

    def learnt_digest(self, keys: Iterable[str]) -> int:
        """Of what has been learnt of these tensors, in whatever order they are listed."""
        return sum(
            zlib.crc32(array.data, zlib.crc32(f"{name} {key}".encode()))
            for key in keys
            for name, array in self.tensors[key].learnt.items()
        )

    def unlearn(self, keys: Iterable[str]) -> None:
        """On all ranks, if they have learnt different things."""
        for state in map(self.tensors.__getitem__, keys):
            state.learnt, state.fitted_by = {}, None

    def check(self, stored: Shapes, version: int) -> dict[str, str]:
        """Refuse stored state of another model, or give the key here for each stored key.

        Either side may lack weights that were frozen, but not both sides weights of the other.
        """
        renamed = renumbered(stored, self.declared) if version == 1 else {k: k for k in stored}
        stored = {renamed[key]: shape for key, shape in stored.items()}
        keys = self._match(self.declared, stored)
        # A weight that followed a freed one of its name has a number that the other job lacks.
        taken = set(keys.values())
        spare = {(name_in(k), shape): k for k, shape in self.declared.items() if k not in taken}
        for key, shape in stored.items():
            if key not in keys and (name_in(key), shape) in spare and not self.literal:
                keys[key] = spare.pop((name_in(key), shape))
        missing = self.declared.keys() - keys.values()
        strangers = [key for key in stored if key not in keys and not self._knows_any([key])]
        if missing and strangers:
            raise _another_model(strangers[0], {}, stored)
        return {theirs: keys.get(key, key) for theirs, key in renamed.items()}

    def check_shard(self, shard: tuple[int, int]) -> None:
        """Refuse to mix two shards' state, which may well have the same names and shapes."""
        if shard != self.shard:
            raise ValueError(
                "the compressor's state and its model are of different shards: {} of {}, and {} "
                "of {}. Give each rank its own state_dict, or call hvd_compress.load after attach, "
                "which fits any mesh.".format(*self.shard, *shard)
            )

    def replace(self, tensors: Mapping[str, TensorState], decisions: Mapping[str, Any]) -> None:
        fresh = {key: TensorState(shape) for key, shape in self.declared.items()}
        self.tensors, self.decisions = {**fresh, **tensors}, copy.deepcopy(dict(decisions))
        self.trails, self.loads = Trails(), self.loads + 1

    def snapshot(self, states: Mapping[str, TensorState]) -> dict[str, Any]:
        tensors = {key: state.describe() for key, state in states.items()}
        for key, state in states.items():
            copies = {name: to_host(a).copy().view(_Portable) for name, a in state.items()}
            tensors[key]["arrays"] = copies
        shard = {} if self.shard == WHOLE else {"shard": list(self.shard)}
        return {"tensors": tensors, "decisions": copy.deepcopy(self.decisions), **shard}

    def _match(self, model: Shapes, stored: Shapes) -> dict[str, str]:
        """The model's key for each stored key that names the same weight, whatever wrapped it."""
        others = {unwrapped(key): key for key in model if not (key in stored or self.literal)}
        keys = {key: key if key in model else others.pop(unwrapped(key), None) for key in stored}
        for theirs, ours in keys.items():
            if ours is not None and model[ours] != stored[theirs]:
                raise _another_model(ours, model, {ours: stored[theirs]})
        return {theirs: ours for theirs, ours in keys.items() if ours is not None}

    def _knows_any(self, keys: Iterable[str]) -> bool:
        return self.literal or any(name_in(key) in self.model_names for key in keys)


class _Portable(np.ndarray):
    """An array that `torch.save` writes as a tensor, since `torch.load` refuses NumPy's.

    `torch.save` asks for pickle's protocol 2. Any other pickle holds a plain array.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain, torch = np.asarray(self), sys.modules.get("torch")
        stored = torch.from_numpy(plain) if torch and protocol == 2 else plain
        return stored.__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, *context: Any) -> Any:
        """What is computed from this array is plain."""
        return np.asarray(array)[()]


def read_snapshot(snapshot: Mapping[str, Any]) -> dict[str, TensorState]:
    """The states in a snapshot, with copies of its arrays."""

    def copied(array: Any) -> np.ndarray:
        return np.array(to_host(array) if hasattr(array, "cpu") else array, np.float32)

    return {
        key: TensorState.restore(state, {name: copied(a) for name, a in state["arrays"].items()})
        for key, state in snapshot["tensors"].items()
    }


def _another_model(key: str, model: Shapes, stored: Shapes) -> ValueError:
    here, there = (f"has shape {s[key]}" if key in s else "is absent" for s in (model, stored))
    return ValueError(
        f"the compressor state is of another model: {key!r} {here} in this model but "
        f"{there} in the state. Load state that was saved with this model, after making "
        "the same optimizers in the same order."
    )
