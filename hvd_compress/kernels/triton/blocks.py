"""The block codecs in Triton, bit for bit as `kernels.reference.blocks` computes them.

Between quantising and the payload, each value has an int32 code. For signs and dithering its
lowest bit is the sign and the others are the level. Scales make one row, in which each lane has
its block's.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .values import (
    BLOCK,
    BLOCKS,
    CHUNK,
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
    rows,
    tile,
)

_LANE_BITS, _ROW_BITS = (tl.constexpr(n.value.bit_length() - 1) for n in (LANES, ROWS))


@triton.jit
def split_mix(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    z = seed.to(tl.uint64) + counter.to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def _random_bits(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    h = counters.to(tl.uint32) + key.to(tl.uint32)
    h = ((h ^ (h >> 16)) * 0x21F0AAAD) ^ (key >> 32).to(tl.uint32)
    h = (h ^ (h >> 15)) * 0x735A2D97
    return h ^ (h >> 15)


@triton.jit
def flip(y: tl.tensor, key: tl.tensor, first_block: tl.tensor) -> tl.tensor:
    """Negate the values that the key chooses. A block draws one word for every 32 values."""
    words = _random_bits(key, (first_block.to(tl.int32) + blocks(1)) * ROWS + lanes(1) % ROWS)
    signs = (repeat(words) << (places() // ROWS).to(tl.uint32)) >> 31 << 31
    return (y.to(tl.uint32, bitcast=True) ^ signs).to(tl.float32, bitcast=True)


@triton.jit
def _partner(y: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """Swap the values that lie `distance` apart in the tile.

    A pair's sum as integers, less one of the two, is the other. That compiles to one shuffle.
    """
    own = tl.reshape(y.to(tl.int32, bitcast=True), (y.numel // (2 * distance), 2, distance))
    other = tl.sum(own, 1, keep_dims=True) - own
    return tl.reshape(other, y.shape).to(tl.float32, bitcast=True)


@triton.jit
def butterfly(y: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """Turn each a and b into a + b and a - b. Products with 1 and -1 are exact."""
    sign = tl.where(tl.arange(0, CHUNK) & distance == 0, 1.0, -1.0)
    return tl.fma(y, sign, _partner(y, distance))


@triton.jit
def hadamard(y: tl.tensor) -> tl.tensor:
    for stage in tl.static_range(_LANE_BITS):
        y = butterfly(y, 1 << stage)
    for stage in tl.static_range(_ROW_BITS):
        y = butterfly(y, THREADS << stage)
    return y


@triton.jit
def _fold(y: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The sum of all runs of `count` rows."""
    return tl.sum(tl.reshape(y, (y.numel // (count * THREADS), count * THREADS)), 0)


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """Give each lane its block's value in a column."""
    return tl.reshape(tl.broadcast_to(x, (x.shape[0], LANES)), (x.shape[0] * LANES,))


@triton.jit
def repeat(row: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(row[None, :], (ROWS, THREADS)), (CHUNK,))


@triton.jit
def block_sum(y: tl.tensor) -> tl.tensor:
    """By repeated halving. `tl.sum` keeps no order, which does not matter for two terms."""
    for stage in tl.static_range(_ROW_BITS):
        y = _fold(y, ROWS >> (stage + 1))
    for stage in tl.static_range(_LANE_BITS):
        y += _partner(y, LANES >> (stage + 1))
    return y


@triton.jit
def inverse(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _level_value(level: tl.tensor, form: tl.constexpr) -> tl.tensor:
    if form.scheme == "linear":
        value = level.to(tl.float32)
    else:
        power = tl.where(level > 0, (level + (127 - form.levels)) << 23, 0)
        value = power.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _round(y: tl.tensor, top: tl.tensor, form: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    last: tl.constexpr = (1 << form.bits) - (1 if form.rotate else 2)
    step = tl.div_rn(top, tl.full(top.shape, last / 2, tl.float32))
    if form.rotate and form.bits < 8:
        fitted = block_sum(tl.abs(y)) * ((1.25 if form.bits == 2 else 0.421875) / BLOCK)
        step = tl.where(fitted < step, fitted, step)
    # Adding 1.5 * 2**23 rounds to an integer, which the low bits then hold.
    rounded = y * repeat(inverse(step)) + last / 2 + 12582912.0
    codes = rounded.to(tl.int32, bitcast=True) - 0x4B400000
    return step, tl.minimum(tl.maximum(codes, 0), last)


@triton.jit
def _dither(
    y: tl.tensor, norm: tl.tensor, random: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if form.scale == "l2":
        unit = y * repeat(inverse(norm))
        norm *= tl.sqrt_rn(block_sum(unit * unit))
    share = tl.minimum(tl.abs(y) * repeat(inverse(norm)), 1.0)
    if form.scheme == "linear":
        uniform = (random >> 8).to(tl.int32).to(tl.float32) * (2.0**-24)
        level = tl.minimum((share * form.levels + uniform).to(tl.int32), form.levels)
        scale = tl.div_rn(norm, tl.full(norm.shape, form.levels, tl.float32))
    else:
        small = share < 2.0 ** (1 - form.levels)
        lifted = tl.where(small, share + 2.0 ** (1 - form.levels), share).to(tl.int32, bitcast=True)
        exponent = (lifted + (random >> 9).to(tl.int32)) >> 23
        level = exponent - (127 - form.levels) - small.to(tl.int32)
        scale = norm
    if form.shrink:
        value = _level_value(level, form)
        square = block_sum(value * value)
        scale = tl.where(square > 0, tl.div_rn(block_sum(value * tl.abs(y)), square), 0.0)
    return scale, level


@triton.jit
def quantize(
    y: tl.tensor, size: tl.tensor, key: tl.tensor, first_block: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and codes of a tile that holds `size` values, and is rotated if it is to be."""
    codes = (y.to(tl.int32, bitcast=True) >> 31) & 1
    if form.scheme == "sign":
        measure = block_sum(tl.abs(y))
        if form.scale == "unit":
            scale = tl.full(measure.shape, 1.0, tl.float32)
        elif form.scale == "mean":
            filled = tl.minimum(size - BLOCK * blocks(1), BLOCK)
            scale = tl.div_rn(measure, filled.to(tl.float32))
        else:
            scale = block_sum(y * repeat(inverse(measure)) * y)
    else:
        largest = tl.reshape(tl.max(tl.reshape(magnitude(y), (ROWS, THREADS)), 0), (BLOCKS, LANES))
        measure = _spread(tl.max(largest, 1, keep_dims=True)).to(tl.float32, bitcast=True)
        if form.scheme == "integer":
            scale, codes = _round(y, measure, form)
        else:
            random = _random_bits(key, first_block.to(tl.int32) * BLOCK + tile())
            scale, level = _dither(y, measure, random, form)
            codes |= level << 1
    if form.scale != "unit":
        scale = tl.where(measure < TINY, 0.0, scale)
    if form.rotate:
        scale *= 1 / BLOCK
    finite = tl.maximum(magnitude(measure), magnitude(scale)) < INFINITY
    scale = tl.where(finite, scale.to(tl.int32, bitcast=True), NAN).to(tl.float32, bitcast=True)
    return scale, tl.where(repeat(scale) > 0, codes, 0)


@triton.jit
def dequantize(scale: tl.tensor, codes: tl.tensor, form: tl.constexpr) -> tl.tensor:
    scale = repeat(scale)
    if form.scheme == "integer":
        y = (codes.to(tl.float32) - ((1 << form.bits) - (1 if form.rotate else 2)) / 2) * scale
    else:
        if form.scheme != "sign":
            scale = _level_value(codes >> 1, form) * scale
        y = (scale.to(tl.int32, bitcast=True) ^ (codes << 31)).to(tl.float32, bitcast=True)
    return y


@triton.jit
def _heads(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, bits: tl.constexpr, count: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first word of each block of the chunk at value `at`, and whether there is that block."""
    length: tl.constexpr = 1 + ROWS * bits
    first = pointer(payload, tl.int32) + at // BLOCK * length
    return first + blocks(count) * length, blocks(count) * BLOCK < size


@triton.jit
def plane_words(bits: tl.tensor) -> tl.tensor:
    """Each row of these zeros and ones as a word, which the lane of that number gets."""
    shifted = tl.reshape(bits << lanes(), (ROWS * BLOCKS, LANES))
    words = _spread(tl.sum(shifted, 1, keep_dims=True))
    return _fold(tl.where(lanes() == rows(), words, 0), 1)


@triton.jit
def pack(
    payload: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    codes: tl.tensor,
    form: tl.constexpr,
) -> None:
    bits: tl.constexpr = form.bits
    heads, exists = _heads(payload, at, size, bits, 1)
    tl.store(heads, scale.to(tl.int32, bitcast=True), exists & (lanes(1) == 0))
    if form.scheme == "integer":
        count: tl.constexpr = ROWS * bits // 8
        packed = _fold(codes << (rows() // count * bits), count).to(tl.uint8)
        heads, exists = _heads(payload, at, size, bits, count)
        tl.store((heads + 1).to(tl.pointer_type(tl.uint8)) + places(count), packed, exists)
    else:
        for bit in tl.static_range(bits):
            plane = plane_words((codes >> bit) & 1)
            tl.store(heads + (1 + bit * ROWS) + lanes(1), plane, exists & (lanes(1) < ROWS))


@triton.jit
def unpack(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    bits: tl.constexpr = form.bits
    heads, exists = _heads(payload, at, size, bits, ROWS)
    if form.scheme == "integer":
        count: tl.constexpr = ROWS * bits // 8
        own = (heads + 1).to(tl.pointer_type(tl.uint8)) + lanes()
        packed = tl.load(own + rows() % count * LANES, exists, 0)
        codes = (packed.to(tl.int32) >> (rows() // count * bits)) & ((1 << bits) - 1)
    else:
        codes = tl.full((CHUNK,), 0, tl.int32)
        for bit in tl.static_range(bits):
            plane = tl.load(heads + (1 + bit * ROWS) + rows(), exists, 0)
            codes |= ((plane >> lanes()) & 1) << bit
    heads, exists = _heads(payload, at, size, bits, 1)
    return tl.load(heads, exists, 0).to(tl.float32, bitcast=True), codes
