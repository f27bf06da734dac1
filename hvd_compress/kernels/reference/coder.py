"""What the reference's kernels give to the coder of a format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..formats import Array, Finite, Format, marks_size, split_mix
from ..table import Table

if TYPE_CHECKING:
    from .kernels import Kernels


class Row(NamedTuple):
    """One piece of a table, in Python's numbers."""

    table: Table
    number: int
    tensor: int
    values: slice
    span: slice
    size: int
    kept: int  # the column `count`
    first_block: int
    width: int
    height: int
    origin: int
    key: int
    stage: int
    #: The bytes after `span` that say which rows were touched.
    marks: slice

    def state(self, column: str) -> Array | None:
        return self.table.part(column, self.number)

    def factor(self, column: str) -> float:
        return float(self.table.tensors.rows[column][self.tensor])


def rows_of(table: Table, form: Format | None = None, stage: int = 0) -> Iterator[Row]:
    """`stage` is added to the table's own."""
    stage += table.stage
    counter = 2 * table.tensors.step + stage * (form is None or form.kept_share == 1)
    for number, piece in enumerate(table.pieces.tolist()):
        tensor, offset, size, start, length, count, first_block, _, width, height, origin, seed = (
            piece
        )
        end = start + length - (marks_size(size, width) if form else 0)
        spans = slice(offset, offset + size), slice(start, end)
        matrix, key = (width, height, origin), split_mix(seed, counter)
        marks = slice(end, start + length)
        yield Row(
            table, number, tensor, *spans, size, count, first_block, *matrix, key, stage, marks
        )


class Coder:
    def __init__(self, kernels: Kernels, form: Format) -> None:
        self.kernels, self.xp, self.form = kernels, kernels.xp, form
        self.cast, self.bitcast, self.arange = kernels.cast, kernels.bitcast, kernels.arange

    def encode(self, row: Row, x: Array, residual: Array | None, payload: Array) -> None:
        """Encode x with feedback into the piece's own bytes, and update the residual."""
        raise ValueError(f"{self.form} cannot be encoded")

    def decode(self, row: Row, payloads: Array, y: Array) -> Finite:
        """Write the mean of the piece's bytes in each row of `payloads` to y."""
        raise NotImplementedError

    def pack_bits(self, bits: Array) -> Array:
        """Eight values of 0 or 1 a byte along the last axis, the first in the lowest bit."""
        eights = self.cast(bits, "uint8").reshape(*bits.shape[:-1], -1, 8)
        return (eights << self._shifts(1)).sum(-1, dtype=self.xp.uint8)

    def unpack_bits(self, packed: Array) -> Array:
        return ((packed[..., None] >> self._shifts(1)) & 1).reshape(*packed.shape[:-1], -1)

    def _shifts(self, bits: int) -> Array:
        return self.cast(self.arange(8 // bits) * bits, "uint8")


def with_residual(row: Row, x: Array, residual: Array | None) -> Array:
    """The sum of x and the scaled residual, which takes the residual's place."""
    if residual is None:
        return x
    residual[:] = x + row.factor("residual_scale") * residual
    return residual
