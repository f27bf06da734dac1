"""A copy of the residuals from before a step, which the kernels update in place."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ..kernels import FLOATS, Array, Kernels, Table, Tensors, make_pieces


class Backup:
    """`owned` has each residual with the index of its tensor. A copy is one call of a kernel."""

    def __init__(self, owned: Sequence[tuple[int, Array]], kernels: Kernels) -> None:
        self._owners, self._kernels = [index for index, _ in owned], kernels
        sizes = np.array([len(array) for _, array in owned])
        tensors, room = Tensors(sizes.tolist()), -(-sizes // 16) * 64  # Whole cache lines.
        tensors.bind("gradient", range(len(owned)), [array for _, array in owned])
        places = {"start": room.cumsum() - room, "length": 4 * sizes}
        self._table = Table(tensors, make_pieces(tensor=range(len(owned)), size=sizes, **places))
        self._copy = kernels.zeros(self._table.payload_bytes, "uint8")

    def take(self) -> None:
        self._kernels.encode(FLOATS, self._table, self._copy)

    def copies(self) -> dict[int, Array]:
        """Views of the copy, by the ids of the residuals."""
        values = self._kernels.bitcast(self._copy, "float32")
        spans = self._table.pieces[["start", "size"]].tolist()
        pairs = zip(self._table.tensors.arrays["gradient"], spans)
        return {id(array): values[start // 4 :][:size] for array, (start, size) in pairs}

    def restore(self, indices: Collection[int]) -> None:
        table, wanted = self._table, [index in indices for index in self._owners]
        chosen = table if all(wanted) else Table(table.tensors, table.pieces[wanted])
        self._kernels.decode(FLOATS, chosen, self._copy[None])
