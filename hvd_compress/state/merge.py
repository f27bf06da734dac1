"""How the states that some ranks had of a tensor become state for any number of ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..kernels.arrays import to_host
from .store import FIELDS, LEARNT, Description, TensorState


def in_place(described: Sequence[Description], ranks: int) -> bool:
    """Whether these states of one tensor, in rank order, can be used as they are."""
    if not any(state["ranks"] for state in described):
        return len(described) == ranks
    wanted = [(rank, ranks, described[0]["step"]) for rank in range(ranks)]
    return [(s["rank"], s["ranks"], s["step"]) for s in described] == wanted


class Merge:
    """Turns the states of one tensor into one that any number of ranks can each take.

    The sum of every old rank's `share` keeps the pending mean residual and the mean momentum.
    Counters and the arrays that are equal on all ranks come from the first rank that has them.
    What the ranks had learnt is left out, and is learnt again.
    """

    def __init__(self, described: Sequence[Description]) -> None:
        holders: dict[tuple[int, int], int] = {}
        for index, state in enumerate(described):
            if state["ranks"]:
                holders.setdefault((state["rank"], state["ranks"]), index)
        self._holders = list(holders.values())
        self._first = described[self._holders[0] if holders else 0]
        size = math.prod(self._first["shape"])
        self.lengths: dict[str, int] = {}
        #: With two levels, only the ranks that code a matrix have its factor.
        self._sources: dict[str, int] = {}
        for index in reversed(self._holders or [0]):
            own = {n: length for n, length in described[index]["lengths"].items() if n in FIELDS}
            self.lengths.update(own)
            self._sources.update(dict.fromkeys(own, index))
        others = *FIELDS[1:], *LEARNT
        if any(name not in others for state in described for name in state["lengths"]):
            self.lengths["residual"] = size

    def share(self, index: int, state: TensorState, name: str) -> np.ndarray:
        share = np.zeros(self.lengths[name], np.float32)
        if index not in self._holders:
            return share
        own = to_host(state.arrays[name]) if name in state.arrays else share
        if name == "residual":
            share += own / state.ranks
            for kind, held in state.pieces.items():
                weight = state.weight(kind) / state.ranks
                for offset, piece in held.items():
                    share[offset : offset + len(piece)] += weight * to_host(piece)
            return share * (state.residual_unit / self._first["unit"])
        if name == "momentum":
            return own * (self._first["scale"] / state.scale / len(self._holders))
        return own if index == self._sources[name] else share

    def result(self, rank: int, ranks: int) -> Description:
        """The state that this rank gets, whose arrays are the sums of the shares."""
        owner = {"rank": rank, "ranks": ranks} if self._holders else {}
        flat = {name: value for name, value in self._first.items() if name != "levels"}
        return {**flat, **owner, "lengths": self.lengths}
