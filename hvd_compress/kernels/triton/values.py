"""Triton functions that treat each value alone.

A program works on one chunk, as a flat tile of 16 rows, each with 32 values of each of 8 blocks.
Triton deals a flat tile out to the threads in turn. So with 256 threads a block stays within one
warp, and its transforms and sums need no shared memory.

Addresses are int64, and bfloat16 is handled as integers, which the interpreter gets right too.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import formats

BLOCK, CHUNK = tl.constexpr(formats.BLOCK), tl.constexpr(formats.CHUNK)
BLOCKS = tl.constexpr(formats.CHUNK // formats.BLOCK)
LANES, ROWS = tl.constexpr(32), tl.constexpr(formats.BLOCK // 32)
THREADS = tl.constexpr(BLOCKS.value * LANES.value)
TRIM_STEPS = tl.constexpr(formats.TRIM_STEPS)
TINY, SAMPLES = tl.constexpr(formats.TINY), tl.constexpr(formats.SAMPLES)
FLOAT32, FLOAT16 = (tl.constexpr(list(formats.WIDTHS).index(n)) for n in ("float32", "float16"))
# The bits of infinity, of the NaN that the C library writes, and of float16's overflow at 65520.
INFINITY, NAN, FLOAT16_OVERFLOW = map(tl.constexpr, (0x7F800000, 0x7FC00000, 0x477FF000))


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def rows(count: tl.constexpr = ROWS) -> tl.tensor:
    """Each value's row, in the tile's first `count` rows. The next three functions are alike."""
    return tl.arange(0, count * THREADS) // THREADS


@triton.jit
def blocks(count: tl.constexpr = ROWS) -> tl.tensor:
    return tl.arange(0, count * THREADS) // LANES % BLOCKS


@triton.jit
def lanes(count: tl.constexpr = ROWS) -> tl.tensor:
    return tl.arange(0, count * THREADS) % LANES


@triton.jit
def places(count: tl.constexpr = ROWS) -> tl.tensor:
    return rows(count) * LANES + lanes(count)


@triton.jit
def tile() -> tl.tensor:
    """Each value's place in the chunk."""
    return blocks() * BLOCK + places()


@triton.jit
def window(
    address: tl.tensor, dtype: tl.constexpr, first: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile of an array from its value `first` on, and a mask for `size` values.

    A thread's share and a row's are added apart, so that the row's stays a constant.
    """
    row, own = rows() * LANES, blocks() * BLOCK + lanes()
    return pointer(address, dtype) + first + own + row, row < size - own


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They sort as the magnitudes do, with NaN last."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def widen(half: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    if dtype == FLOAT16:
        x = half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        x = (half.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def load(address: tl.tensor, dtype: tl.tensor, first: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`size` values of an array from its value `first` on, as a float32 tile padded with zeros."""
    if dtype == FLOAT32:
        floats, inside = window(address, tl.float32, first, size)
        x = tl.load(floats, inside, 0.0)
    else:
        halves, inside = window(address, tl.int16, first, size)
        x = widen(tl.load(halves, inside, 0), dtype)
    return x


@triton.jit
def gather(address: tl.tensor, dtype: tl.tensor, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if dtype == FLOAT32:
        x = tl.load(pointer(address, tl.float32) + places, inside, 0.0)
    else:
        x = widen(tl.load(pointer(address, tl.int16) + places, inside, 0), dtype)
    return x


@triton.jit
def load_bits(address: tl.tensor, first: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Like `load`, for an array of bits. `first` is a multiple of 32."""
    words = tl.load(pointer(address, tl.int32) + first // LANES + tile() // LANES, tile() < size, 0)
    return (words >> lanes()) & 1 != 0


@triton.jit
def store(
    address: tl.tensor, dtype: tl.tensor, first: tl.tensor, size: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """The reverse of `load`. It rounds to nearest with ties to even, and gives what it stored."""
    if dtype == FLOAT32:
        floats, inside = window(address, tl.float32, first, size)
        tl.store(floats, x, inside)
    else:
        if dtype == FLOAT16:
            half = x.to(tl.float16).to(tl.int16, bitcast=True)
        else:
            bits = x.to(tl.int32, bitcast=True)
            rounded = bits + 0x7FFF + ((bits >> 16) & 1)
            half = (tl.where(magnitude(x) > INFINITY, bits | 0x400000, rounded) >> 16).to(tl.int16)
        halves, inside = window(address, tl.int16, first, size)
        tl.store(halves, half, inside)
        x = widen(half, dtype)
    return x


@triton.jit
def mean_of(
    rows: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    dtype: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    """The sum, in order, of `count` arrays that lie `stride` bytes apart, over `divisor`."""
    total = load(rows, dtype, first, size)
    row = tl.full((), 1, tl.int64)
    while row < count:
        total += load(rows + row * stride, dtype, first, size)
        row += 1
    if divisor != 1:
        total = tl.div_rn(total, divisor.to(tl.float32))
    return total


@triton.jit
def momentum_after(g: tl.tensor, before: tl.tensor, scale: tl.tensor) -> tl.tensor:
    after = before * scale + g
    return tl.where(tl.abs(after) < TINY, 0.0, after)


@triton.jit
def report(flags: tl.tensor, finite: tl.tensor) -> None:
    """Each program has a byte of its own, so the flags need no clearing and no atomics."""
    tl.store(pointer(flags, tl.int8) + tl.program_id(0), tl.min(finite.to(tl.int32)).to(tl.int8))
