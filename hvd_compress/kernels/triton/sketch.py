"""The sketch in Triton, bit for bit as `kernels.reference.sketch` computes it.

Its blocks need not start on a word, so they are read and written as bytes.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import formats
from .blocks import block_sum, butterfly, inverse, plane_words, repeat
from .values import (
    BLOCK,
    INFINITY,
    LANES,
    NAN,
    ROWS,
    THREADS,
    TINY,
    blocks,
    lanes,
    magnitude,
    places,
    pointer,
)

_HEAD = tl.constexpr(formats.SKETCH_HEAD)


@triton.jit
def turn(y: tl.tensor, kept: tl.constexpr) -> tl.tensor:
    """The Hadamard transform, with the stages between quarters first, and zeros from `kept` on."""
    for stage in tl.static_range(2):
        y = butterfly(y, THREADS * (ROWS // 4) << stage)
    for stage in tl.static_range(5):
        y = butterfly(y, 1 << stage)
    for stage in tl.static_range(2):
        y = butterfly(y, THREADS << stage)
    return tl.where(places() < kept, y, 0.0)


@triton.jit
def quantize(y: tl.tensor, kept: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    l1 = block_sum(tl.abs(y))
    square = block_sum(y * repeat(inverse(l1)) * y)
    bits = tl.div_rn(square, tl.full(l1.shape, kept, tl.float32)).to(tl.int32, bitcast=True)
    bits = tl.where(l1 < TINY, 0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16)
    scale = tl.where(magnitude(l1) < INFINITY, bits, NAN).to(tl.float32, bitcast=True)
    return scale, tl.where(repeat(scale) > 0, (y.to(tl.int32, bitcast=True) >> 31) & 1, 0)


@triton.jit
def dequantize(scale: tl.tensor, codes: tl.tensor, kept: tl.constexpr) -> tl.tensor:
    bits = repeat(scale).to(tl.int32, bitcast=True) ^ (codes << 31)
    return tl.where(places() < kept, bits, 0).to(tl.float32, bitcast=True)


@triton.jit
def _heads(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, kept: tl.constexpr, count: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first byte of each block of the chunk at value `at`, and whether there is that block."""
    length: tl.constexpr = _HEAD + kept // 8
    first = pointer(payload, tl.uint8) + at // BLOCK * length
    return first + blocks(count) * length, blocks(count) * BLOCK < size


@triton.jit
def pack(
    payload: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    codes: tl.tensor,
    kept: tl.constexpr,
) -> None:
    heads, exists = _heads(payload, at, size, kept, 1)
    halves = scale.to(tl.int32, bitcast=True) >> (16 + 8 * (lanes(1) % _HEAD))
    tl.store(heads + lanes(1), halves.to(tl.uint8), exists & (lanes(1) < _HEAD))
    words = plane_words(codes)
    for byte in tl.static_range(LANES // 8):
        place = LANES // 8 * lanes(1) + byte
        own = (words >> 8 * byte).to(tl.uint8)
        tl.store(heads + _HEAD + place, own, exists & (place < kept // 8))


@triton.jit
def unpack(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, kept: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    heads, exists = _heads(payload, at, size, kept, ROWS)
    packed = tl.load(heads + _HEAD + places() // 8, exists & (places() < kept), 0)
    heads, exists = _heads(payload, at, size, kept, 1)
    low, high = tl.load(heads, exists, 0).to(tl.int32), tl.load(heads + 1, exists, 0).to(tl.int32)
    scale = (low << 16 | high << 24).to(tl.float32, bitcast=True)
    return scale, (packed.to(tl.int32) >> lanes() % 8) & 1
