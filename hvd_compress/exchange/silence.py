"""Keeps the noise off silent weights, which have had no gradient on any rank so far.

All ranks hold the same bit for each such weight. A rank that has a gradient for one says so in its
vote, and all then agree on the weights that have woken, before they zero the others' means.

A tensor is no longer followed once none of it is silent. Nor is an embedding whose first gradient
leaves only whole rows silent, since the payloads' marks cover those with no further message.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..kernels import BLOCK, Array, Finite, Kernels, Table, make_pieces, scaled_sides
from ..state import Arenas, TensorSpec
from ..stats import Ledger
from ..transport.group import Group
from ..transport.union import Union

_NONE = np.zeros(0, np.float32)
_BITS_SET = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)


class Silence:
    """Bits are packed in bytes, and each tensor has whole words of 32."""

    def __init__(
        self, specs: Sequence[TensorSpec], kernels: Kernels, arenas: Arenas, name: str
    ) -> None:
        self._specs, self._kernels, self._arenas = specs, kernels, arenas
        self._union = Union(name)
        self._spans: dict[int, slice] = {}
        self._parts: Sequence[Table] = ()
        #: The silent bits in host memory, and those and the woken ones where the kernels are.
        self._bits = np.zeros(0, np.uint8)
        self._silent: Array = None
        self._woken: Array = None
        #: For each tensor that is followed, the share of the noise that is left in the last means,
        #: and that which the bits that count would leave. Neither is ever changed in place.
        self.noise_left: dict[int, float] = {}
        self._noise_left: dict[int, float] = {}

    def fit(self, indices: Sequence[int], parts: Sequence[Table]) -> None:
        """Follow these tensors. With two levels, the `parts` have their residuals."""
        bits, states = {}, self._arenas.states
        for index in sorted(indices, key=lambda index: self._specs[index].key):
            if (stored := states[index].learnt.get("silent")) is None:
                bits[index] = _all_of(self._specs[index].size)
            else:
                bits[index] = stored.astype("<u2").view(np.uint8)
        self._parts = parts
        self._follow({index: own for index, own in bits.items() if len(own)})

    def find_woken(self) -> Finite:
        """Whether this rank has a gradient for a silent weight."""
        return self._kernels.find_woken(self._whole) if self._spans else False

    def agree(self, group: Group, ledger: Ledger) -> np.ndarray:
        """On all ranks: the bits of the weights that are still silent."""
        woken = np.array(self._kernels.fetch(True, self._woken)[1][0])
        spans = self._spans.values()
        # Most tensors wake whole in their first step, which one flag can say.
        whole = [np.array_equal(woken[span], self._bits[span]) for span in spans]
        for span in (span for span, flag in zip(spans, whole) if flag):
            woken[span] = 0
        own = np.concatenate([np.packbits(whole), woken])
        union, sent = self._union.of(group, own)
        ledger.count_aside(sum(sent), len(sent))
        silent = self._bits & ~union[-len(woken) :]
        for span, flag in zip(spans, np.unpackbits(union[: -len(woken)])):
            if flag:
                silent[span] = 0
        return silent

    def zero_means(self, agreed: np.ndarray | None) -> None:
        """Go by the bits that were `agreed` in this step, if any were. They do not count yet."""
        self.noise_left = self._noise_left if agreed is None else self._shares(agreed)
        if not self._spans:
            return
        tensors = self._arenas.tensors
        if agreed is not None:
            self._woken[:] = self._kernels.upload(agreed)
            tensors.swap("silent", "woken")
        try:
            for table in (*self._owned, self._whole):
                self._kernels.zero_silent(table)
        finally:
            if agreed is not None:
                tensors.swap("silent", "woken")

    def commit(self, agreed: np.ndarray | None) -> None:
        if agreed is None:
            return
        followed = {index: agreed[span] for index, span in self._spans.items()}
        for index, span in self._spans.items():
            if np.array_equal(bits := agreed[span], self._bits[span]):
                continue
            learnt = self._arenas.states[index].learnt
            first = "silent" not in learnt
            if not bits.any() or (first and _in_whole_rows(bits, self._specs[index])):
                learnt["silent"] = _NONE
                del followed[index]
            else:  # Stored arrays are float32, which holds 16 bits as a whole number.
                learnt["silent"] = bits.view("<u2").astype(np.float32)
        self._arenas.digest = None
        self._kernels.follow()
        if len(followed) < len(self._spans):
            self._follow(followed)
        else:
            self._bits, self._silent[:] = agreed, self._kernels.upload(agreed)
            self._noise_left = self.noise_left

    def _shares(self, bits: np.ndarray) -> dict[int, float]:
        return {i: _live_share(bits[span], self._specs[i].size) for i, span in self._spans.items()}

    def _follow(self, bits: dict[int, np.ndarray]) -> None:
        kernels, tensors, indices = self._kernels, self._arenas.tensors, list(bits)
        ends = np.cumsum([0, *map(len, bits.values())]).tolist()
        self._spans = dict(zip(indices, map(slice, ends, ends[1:])))
        self._bits = np.concatenate([np.zeros(0, np.uint8), *bits.values()])
        self._silent, self._woken = (kernels.zeros(ends[-1], "uint8") for _ in range(2))
        self._noise_left = self._shares(self._bits)
        tensors.unbind("silent", "woken")
        if not bits:
            return
        self._silent[:] = kernels.upload(self._bits)
        for column, array in (("silent", self._silent), ("woken", self._woken)):
            words = [kernels.bitcast(array[span], "float32") for span in self._spans.values()]
            tensors.bind(column, indices, words)
        sizes = [self._specs[index].size for index in indices]
        self._whole = Table(tensors, make_pieces(tensor=indices, size=sizes))
        self._owned = []
        for part in self._parts:
            if rows := [row for row, index in enumerate(part.indices) if index in bits]:
                self._owned.append(table := Table(tensors, part.pieces[rows]))
                table.bind_second_residuals([part.second_residuals[row] for row in rows])


def _all_of(size: int) -> np.ndarray:
    words = np.full(-(-size // 32), 2**32 - 1, "<u4")
    words[-1:] >>= -size % 32
    return words.view(np.uint8)


def _live_share(bits: np.ndarray, size: int) -> float:
    """How much of its block is not silent, for an average weight that is not."""
    if bits.max() == 0 or bits.min() == 255:
        return 1.0
    starts = np.arange(0, size, BLOCK)
    filled = np.minimum(size - starts, BLOCK)
    live = filled - np.add.reduceat(_BITS_SET[bits], starts // 8, dtype=np.int64)
    return int(live @ live) / max(int(live @ filled), 1) or 1.0


def _in_whole_rows(bits: np.ndarray, spec: TensorSpec) -> bool:
    if not (width := scaled_sides(spec.shape)[0]):
        return False
    rows = np.unpackbits(bits, count=spec.size, bitorder="little").reshape(-1, width)
    return np.array_equal(rows.min(1), rows.max(1))
