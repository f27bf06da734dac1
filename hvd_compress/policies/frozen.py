"""A weight rests in a step only if it is frozen on every rank, as in dense training.

The roll call compares a digest of the weights that each rank would rest. Only where those differ do
the ranks exchange their lists, and each keeps the result for as long as its own list is the same.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from ..transport.group import Group


class FrozenWeights:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._own: set[str] = set()
        #: This rank's frozen weights when the ranks last differed, and those that all had.
        self._asked, self._agreed = self._own, self._own

    def resting(self, frozen: Sequence[int]) -> tuple[list[int], int]:
        """Those of these indices that rest as far as this rank knows, and their digest."""
        self._own = {self._keys[index] for index in frozen}
        keys = self._agreed if self._own == self._asked else self._own
        return [i for i in frozen if self._keys[i] in keys], zlib.crc32(repr(sorted(keys)).encode())

    def agree(self, group: Group) -> None:
        """On all ranks, once their digests have differed."""
        everyone = group.gather_json("hvd_compress.frozen", sorted(self._own))
        self._asked, self._agreed = self._own, self._own.intersection(*everyone)
