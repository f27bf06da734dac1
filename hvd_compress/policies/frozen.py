"""A weight rests in a step only if it is frozen on every rank, as in dense training.

The roll call compares a digest of the weights that each rank would rest. Only where those differ do
the ranks exchange their lists, and each keeps the result for as long as its own list is the same.
The mean of that step is sound without momentum or decay. With those, the step is made again.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from ..transport.group import Group


class FrozenWeights:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        #: The index of each tensor that is frozen on this rank, by its key.
        self._own: dict[str, int] = {}
        #: This rank's frozen tensors when the ranks last differed, and those that all had.
        self._asked, self._agreed = self._own, self._own

    @property
    def resting(self) -> list[int]:
        """The indices of the tensors that rest, as far as this rank knows."""
        return list((self._agreed if self._own == self._asked else self._own).values())

    def propose(self, frozen: Sequence[int]) -> int:
        """Take this rank's frozen tensors for a step, and give the digest for the roll call."""
        self._own = {self._keys[index]: index for index in frozen}
        return zlib.crc32(repr(sorted([self._keys[index] for index in self.resting])).encode())

    def agree(self, group: Group) -> None:
        """On all ranks, once their digests have differed."""
        everyone = set(self._own).intersection(*group.gather_json(__name__, list(self._own)))
        self._asked, self._agreed = self._own, {key: self._own[key] for key in everyone}
