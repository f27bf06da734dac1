"""What the coding of a matrix adds to that of a vector: scales, and marks of touched rows."""

from __future__ import annotations

from ..arrays import Arrays
from ..formats import BLOCK, CHUNK, Array, marks_size
from .coder import Row


def scaled(arrays: Arrays, row: Row, column: str, blocks: Array) -> Array:
    """The blocks of a piece, times their "scales" or "inverses". Padding stays as it is."""
    if not row.width:
        return blocks
    lines = row.table.tensors.arrays[column][row.tensor]
    if lines is None:
        raise ValueError("a matrix has too few scales")
    places = row.origin + arrays.arange(row.size)
    factors = arrays.zeros(BLOCK * len(blocks)) + 1
    factors[: row.size] = lines[places % row.width]
    if row.height:
        starts = arrays.arange(row.size) // BLOCK * BLOCK
        in_row = ((row.origin + starts) % row.width + BLOCK <= row.width) & (
            starts + BLOCK <= row.size
        )
        factors[: row.size] *= arrays.xp.where(in_row, 1, lines[row.width + places // row.width])
    return blocks * factors.reshape(-1, BLOCK)


def _mark_numbers(arrays: Arrays, row: Row) -> Array:
    """For each value, the number of its row's bit. Each chunk has its own bytes."""
    at = arrays.arange(row.size)
    rows = (row.origin + at) // row.width - (row.origin + at // CHUNK * CHUNK) // row.width
    return at // CHUNK * (8 * marks_size(CHUNK, row.width)) + rows


def touched_rows(arrays: Arrays, row: Row, x: Array) -> Array:
    """A 1 or 0 for each bit of the marks."""
    bits = arrays.zeros(8 * marks_size(row.size, row.width) + 1, "uint8")
    # Zeros go to a spare bit, since choosing the others would wait for a device.
    bits[arrays.xp.where(x != 0, _mark_numbers(arrays, row), len(bits) - 1)] = 1
    return bits[:-1]


def joined_marks(row: Row, payloads: Array) -> Array:
    first, *others = payloads[:, row.marks]
    for marks in others:
        first = first | marks
    return first


def untouched(arrays: Arrays, row: Row, marks: Array) -> Array:
    """Whether each value lies in a row whose mark is clear."""
    numbers = _mark_numbers(arrays, row)
    return (marks[numbers // 8] >> numbers % 8) & 1 == 0
