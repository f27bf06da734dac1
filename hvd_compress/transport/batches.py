"""Joins small allgathers, for a framework that runs only one collective at a time.

Each call of such a framework takes some round trips, whatever its size. So a rank sends all that it
has ready, as the next bytes of one stream. Ranks need not cut their streams alike. An allgather is
complete once every stream has reached its end, and until then its rank takes part in each call.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np

from .group import Collective

# The most that one call brings in. Beyond it, copying costs more than a call.
_MOST_BYTES = 1 << 23
_HEADER_BYTES = 8


class Batches:
    """`allgather` takes any number of bytes from each of the `ranks`."""

    def __init__(self, ranks: int, allgather: Callable[[np.ndarray], np.ndarray]) -> None:
        self._allgather = allgather
        self._streams = [bytearray() for _ in range(ranks)]
        #: The lengths of those that this rank has sent, and some other has not.
        self._open: collections.deque[int] = collections.deque()

    def advance(self, unfinished: Sequence[Collective]) -> list[np.ndarray]:
        """Make one call, and give the results of as many of these as it completes.

        They are in the order that all ranks start them in, and the first must be one that `joins`.
        """
        parts, room = [], _MOST_BYTES // len(self._streams)
        for collective in unfinished[len(self._open) :]:
            room -= len(collective.data)
            if room < 0 or not self.joins(collective):
                break
            parts.append(collective.data)
        self._open.extend(map(len, parts))
        header = np.array([sum(map(len, parts))], "<i8").view(np.uint8)
        received = self._allgather(np.concatenate([header, *parts])).data
        for stream in self._streams:
            end = _HEADER_BYTES + int.from_bytes(received[:_HEADER_BYTES], "little")
            stream += received[_HEADER_BYTES:end]
            received = received[end:]
        results = []
        while self._open and self._open[0] <= min(map(len, self._streams)):
            results.append(self._take(self._open.popleft()))
        return results

    def joins(self, collective: Collective) -> bool:
        """The answer is the same on every rank."""
        plain = collective.kind == "allgather" and not collective.roll_call
        return plain and len(collective.data) * len(self._streams) <= _MOST_BYTES

    def _take(self, length: int) -> np.ndarray:
        rows = np.concatenate([np.frombuffer(s, np.uint8, length) for s in self._streams])
        for stream in self._streams:
            del stream[:length]
        return rows
