"""A matrix's scales and the marks of its touched rows, as `kernels.reference.matrices` has them.

A chunk has `size` values, from value `first` of a matrix of this `width` on.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .values import BLOCK, CHUNK, blocks, places, pointer, tile

# A power of two that is at least the bytes of a chunk's marks.
_MOST_BYTES = tl.constexpr(CHUNK.value // 4)


@triton.jit
def rows_and_columns(first: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows count from the chunk's first. A width fits 32 bits, in which dividing is much faster."""
    along = (first % width).to(tl.int32) + tile()
    return along // width.to(tl.int32), along % width.to(tl.int32)


@triton.jit
def scaled(
    x: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
) -> tl.tensor:
    """`lines` is the address of the scales or of the inverses."""
    if width != 0:
        rows, columns = rows_and_columns(first, width)
        own, inside = pointer(lines, tl.float32), tile() < size
        factors = tl.load(own + columns, inside, 1.0)
        if height != 0:
            start = columns - places()
            needed = (start < 0) | (start + BLOCK > width) | ((blocks() + 1) * BLOCK > size)
            factors *= tl.load(own + width + first // width + rows, inside & needed, 1.0)
        x *= factors
    return x


@triton.jit
def marks_length(size: tl.tensor, width: tl.tensor) -> tl.tensor:
    return ((size - 1) // width + 9) // 8


@triton.jit
def _four_marks(touched: tl.tensor, rows: tl.tensor, quad: tl.tensor) -> tl.tensor:
    """One sum counts the values of four rows, in 16 bits each."""
    ones = (touched & (rows >> 2 == quad)).to(tl.int64)
    counts = tl.sum(ones << (16 * (rows & 3)).to(tl.int64))
    marks = tl.full((), 0, tl.int32)
    for row in tl.static_range(4):
        marks |= ((counts >> (16 * row)) & 0xFFFF != 0).to(tl.int32) << row
    return marks


@triton.jit
def mark_rows(
    x: tl.tensor, marks: tl.tensor, first: tl.tensor, size: tl.tensor, width: tl.tensor
) -> None:
    out, length, touched = pointer(marks, tl.uint8), marks_length(size, width), x != 0
    if tl.sum(touched.to(tl.int32)) == size:
        at = tl.arange(0, _MOST_BYTES)
        count = ((first % width + size - 1) // width + 1).to(tl.int32)
        bits = tl.minimum(tl.maximum(count - 8 * at, 0), 8)
        tl.store(out + at, ((1 << bits) - 1).to(tl.uint8), at < length)
    else:
        rows, _ = rows_and_columns(first, width)
        n = tl.full((), 0, tl.int32)
        while n < length:
            low, high = _four_marks(touched, rows, 2 * n), _four_marks(touched, rows, 2 * n + 1)
            tl.store(out + n, (low | high << 4).to(tl.uint8))
            n += 1


@triton.jit
def _union(
    marks: tl.tensor, stride: tl.tensor, count: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    union = at * 0
    rank = tl.full((), 0, tl.int64)
    while rank < count:
        union |= tl.load(pointer(marks + rank * stride, tl.uint8) + at, inside, 0).to(tl.int32)
        rank += 1
    return union


@triton.jit
def join_marks(
    marks: tl.tensor, stride: tl.tensor, count: tl.tensor, reply: tl.tensor, length: tl.tensor
) -> None:
    at = tl.arange(0, _MOST_BYTES)
    union = _union(marks, stride, count, at, at < length)
    tl.store(pointer(reply, tl.uint8) + at, union.to(tl.uint8), at < length)


@triton.jit
def untouched(
    marks: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Whether each value lies in a row whose mark is clear in all `count` payloads."""
    rows, _ = rows_and_columns(first, width)
    union = _union(marks, stride, count, rows >> 3, tile() < size)
    return ((union >> (rows & 7)) & 1 == 0) & (tile() < size)
