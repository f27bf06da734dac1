"""A small allgather that any thread may start, wherever its rank is among other collectives."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .group import Collective, Group

#: Waits for every rank's int64 values, and gives a row for each.
Count = Callable[[], np.ndarray]


class Ballots:
    """All ranks cast once in each ballot, and count it before they cast again."""

    def cast(self, values: np.ndarray) -> Count:
        """It waits for no other rank."""
        raise NotImplementedError


class NamedBallots(Ballots):
    """For a group that matches collectives by name. A rank that has joined gives zeros."""

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name

    def cast(self, values: np.ndarray) -> Count:
        group, data = self._group, values.view(np.uint8)
        handle = group.start(Collective(group, "allgather", self._name, data, roll_call=True))
        return lambda: group.result(handle).view(np.int64).reshape(group.size, -1)
