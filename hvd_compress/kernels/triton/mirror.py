"""Copies of a table's rows on the device, which are sent again only when they have changed."""

from __future__ import annotations

import collections
import weakref

import numpy as np
import torch

from .. import Table, Tensors
from ..formats import CHUNK
from ..torch import TorchKernels

# Callers outside a step never wait, and must not pile copies up.
_MOST_RETIRED = 4096


def chunks_of(pieces: np.ndarray) -> np.ndarray:
    counts: np.ndarray = -(-pieces["size"] // CHUNK)
    return counts


class Mirror:
    """A copy is replaced and never written to, so a launch that is queued keeps its rows."""

    def __init__(self, kernels: TorchKernels) -> None:
        self._kernels = weakref.proxy(kernels)
        self._pieces: weakref.WeakKeyDictionary[Table, tuple[int, torch.Tensor]]
        self._rows: weakref.WeakKeyDictionary[Table | Tensors, tuple[np.ndarray, torch.Tensor]]
        self._pieces, self._rows = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        #: Replaced copies, which another stream may read until the device has been waited for.
        self.retired: collections.deque[torch.Tensor] = collections.deque(maxlen=_MOST_RETIRED)

    def pieces(self, table: Table) -> tuple[int, int]:
        """The number of chunks, and the address of the pieces as `programs` lays them out."""
        if table not in self._pieces:
            pieces = table.pieces
            numbers = np.repeat(np.arange(len(table)), chunks_of(pieces))
            pairs = np.stack([numbers, pieces["tensor"][numbers]], 1).astype(np.int32)
            whole = np.concatenate([pairs.reshape(-1).view(np.uint8), pieces.view(np.uint8)])
            self._pieces[table] = len(numbers), self._kernels.upload(whole)
        chunks, copy = self._pieces[table]
        return chunks, copy.data_ptr() + 8 * chunks

    def tensors(self, tensors: Tensors, needed: np.ndarray) -> int:
        """The address of a copy in which the `needed` rows are current."""
        rows = tensors.rows.view(np.int64).reshape(len(tensors.rows), -1)
        return self._current(tensors, rows, needed)

    def second_residuals(self, table: Table) -> int:
        return self._current(table, table.second_addresses.view(np.int64), np.arange(len(table)))

    def _current(self, owner: Table | Tensors, rows: np.ndarray, needed: np.ndarray) -> int:
        kept = self._rows.get(owner)
        if kept is None or kept[0].take(needed, 0).tobytes() != rows.take(needed, 0).tobytes():
            self.retired.extend(kept[1:] if kept else ())
            kept = self._rows[owner] = rows.copy(), self._kernels.upload(rows)
        return kept[1].data_ptr()
