"""The block codecs in array operations, bit for bit as c_src/kernels_block.h computes them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..arrays import Arrays
from ..formats import BLOCK, TINY, Array, Finite, Format
from .coder import Coder, Row
from .matrices import scaled

_WORD = 0xFFFFFFFF


def random_bits(counters: Array, key: int | Array) -> Array:
    """32 random bits for each int64 counter, from one key or from an int64 key for each."""
    h = (counters + (key & _WORD)) & _WORD
    h = (((h ^ (h >> 16)) * 0x21F0AAAD) & _WORD) ^ ((key >> 32) & _WORD)
    h = ((h ^ (h >> 15)) * 0x735A2D97) & _WORD
    return h ^ (h >> 15)


def block_sum(blocks: Array) -> Array:
    """Each row's sum by repeated halving, as a column."""
    while blocks.shape[1] > 1:
        half = blocks.shape[1] // 2
        blocks = blocks[:, :half] + blocks[:, half:]
    return blocks


def as_blocks(arrays: Arrays, x: Array) -> Array:
    """A row for each block, the last one padded with zeros."""
    if len(x) % BLOCK:
        x = arrays.xp.concatenate([x, arrays.zeros(-len(x) % BLOCK)])
    return x.reshape(-1, BLOCK)


class BlockCoder(Coder):
    """Arrays here have a row for each block, and scales are columns."""

    def encode(self, row: Row, x: Array, residual: Array | None, payload: Array) -> None:
        xp, form, size = self.xp, self.form, len(x)
        carried = None if residual is None else row.factor("residual_scale") * residual
        rate = row.table.tensors.feedback_rate
        y = as_blocks(self.kernels, x if carried is None else x + rate * carried)
        if form.rotate:
            signs = self.signs(row.key, row.first_block, len(y))
            y = self._hadamard(scaled(self.kernels, row, "inverses", y) * signs)
        if form.scheme == "sign":
            scale, codes = self._encode_signs(y, BLOCK * len(y) if form.rotate else size)
        elif form.scheme == "integer":
            scale, codes = self._encode_integers(y)
        else:
            scale, codes = self._encode_dithered(row, y)
        if form.rotate:
            scale = scale * (1 / BLOCK)
        scale = xp.where(xp.isfinite(scale), scale, math.nan)
        codes = codes * (scale > 0)
        out = payload.reshape(len(y), form.block_bytes)
        out[:, :4] = self.bitcast(scale, "uint8")
        out[:, 4:] = codes
        if residual is not None:
            sent = self._decode(codes, scale)
            if form.rotate:
                sent = scaled(self.kernels, row, "scales", self._hadamard(sent) * signs)
            left = as_blocks(self.kernels, x + carried) - sent
            residual[:] = xp.where(xp.isnan(scale), 0, left).reshape(-1)[:size]

    def decode(self, row: Row, payloads: Array, y: Array) -> Finite:
        form, count = self.form, len(payloads)
        first, *others = (own.reshape(-1, form.block_bytes) for own in payloads[:, row.span])
        total = self._rotated_share(first, count)
        for blocks in others:
            total = total + self._rotated_share(blocks, count)
        if form.rotate:
            total = self._hadamard(total) * self.signs(row.key, row.first_block, len(total))
            total = scaled(self.kernels, row, "scales", total)
        y[:] = total.reshape(-1)[: len(y)]
        return self.xp.isfinite(total).all()

    def _rotated_share(self, blocks: Array, count: int) -> Array:
        """What one of `count` payloads adds to their mean, before any rotation is undone."""
        return self._decode(blocks[:, 4:], self._share_of(blocks[:, :4], count))

    def _share_of(self, scale_bytes: Array, count: int) -> Array:
        scale = self.bitcast(scale_bytes, "float32")
        self.kernels.require(~(scale < 0), "a negative scale")
        return self.kernels.divide(scale, count)

    def signs(self, key: int, first_block: int, count: int) -> Array:
        words = random_bits(self.arange(16 * count) + 16 * first_block, key).reshape(count, 1, 16)
        shifts = self.cast(31 - self.arange(32), "int32").reshape(32, 1)
        flipped = (self.cast(words, "int32") >> shifts) & 1
        return 1 - 2 * self.cast(flipped, "float32").reshape(count, BLOCK)

    def _hadamard(self, y: Array, stages: Iterable[int] = range(BLOCK.bit_length() - 1)) -> Array:
        for stage in stages:
            pairs = y.reshape(-1, 2, 1 << stage)
            y = self.xp.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
        return y.reshape(-1, BLOCK)

    def _guard(self, measure: Array, scale: Array) -> Array:
        """NaN for a block whose `measure` of size is not finite, and 0 where it is tiny."""
        xp = self.xp
        return xp.where(xp.isfinite(measure), xp.where(measure < TINY, 0, scale), math.nan)

    def _encode_signs(self, y: Array, filled: int) -> tuple[Array, Array]:
        xp, form = self.xp, self.form
        l1 = block_sum(abs(y))
        if form.scale == "unit":
            scale = l1 * 0 + 1
        elif form.scale == "mean":
            counts = xp.clip(filled - BLOCK * self.arange(len(y)), 1, BLOCK)[:, None]
            scale = self._guard(l1, l1 / self.cast(counts, "float32"))
        else:
            scale = self._guard(l1, block_sum(y * (1 / l1) * y))
        return scale, self.pack_bits(xp.signbit(y))

    def _encode_integers(self, y: Array) -> tuple[Array, Array]:
        xp, form, centre = self.xp, self.form, _centre(self.form)
        top = xp.amax(abs(y), 1)[:, None]
        step = self.kernels.divide(top, centre)
        if form.rotate and form.bits < 8:
            best = 1.25 if form.bits == 2 else 0.421875
            step = xp.minimum(step, block_sum(abs(y)) * (best / BLOCK))
        codes = self.cast(xp.clip(xp.round(y * (1 / step) + centre), 0, 2 * centre), "uint8")
        runs = codes.reshape(len(y), 8 // form.bits, -1) << self._shifts(form.bits)[:, None]
        return self._guard(top, step), runs.sum(1, dtype=xp.uint8)

    def _encode_dithered(self, row: Row, y: Array) -> tuple[Array, Array]:
        xp, form = self.xp, self.form
        norm = top = xp.amax(abs(y), 1)[:, None]
        if form.scale == "l2":
            unit = y * (1 / top)
            norm = top * self.cast(xp.sqrt(self.cast(block_sum(unit * unit), "float64")), "float32")
        share = xp.clip(abs(y) * (1 / norm), 0, 1)
        counters = self.arange(BLOCK * len(y)) + BLOCK * row.first_block
        random = random_bits(counters, row.key).reshape(y.shape)
        if form.scheme == "linear":
            uniform = self.cast(random >> 8, "float32") * 2.0**-24
            level = xp.clip(self.cast(share * form.levels + uniform, "int32"), 0, form.levels)
            scale = self.kernels.divide(norm, form.levels)
        else:
            lowest = 2.0 ** (1 - form.levels)
            small = share < lowest
            lifted = self.bitcast(xp.where(small, share + lowest, share), "int32")
            exponent = self.cast((lifted + (random >> 9)) >> 23, "int32")
            level, scale = exponent - (127 - form.levels) - self.cast(small, "int32"), norm
        if form.shrink:
            value = self._level_value(level)
            square = block_sum(value * value)
            scale = xp.where(square > 0, block_sum(value * abs(y)) / square, 0)
        planes = [xp.signbit(y), *((level >> bit) & 1 for bit in range(form.bits - 1))]
        return self._guard(top, scale), xp.concatenate([self.pack_bits(p) for p in planes], 1)

    def _level_value(self, level: Array) -> Array:
        if self.form.scheme == "linear":
            return self.cast(level, "float32")
        power = self.bitcast((level + (127 - self.form.levels)) << 23, "float32")
        return self.xp.where(level > 0, power, 0)

    def _decode(self, codes: Array, scale: Array) -> Array:
        if (form := self.form).scheme == "integer":
            runs = (codes[:, None] >> self._shifts(form.bits)[:, None]) & ((1 << form.bits) - 1)
            return (self.cast(runs, "float32").reshape(-1, BLOCK) - _centre(form)) * scale
        planes = self.unpack_bits(codes).reshape(-1, form.bits, BLOCK)
        if form.scheme != "sign":
            digits = self.cast(planes[:, 1:], "int32")
            level = sum((digits[:, bit] << bit for bit in range(1, form.bits - 1)), digits[:, 0])
            self.kernels.require(level <= form.levels, "a level out of range")
            scale = self._level_value(level) * scale
        return self.xp.where(planes[:, 0] > 0, -scale, scale)


def _centre(form: Format) -> float:
    return 2 ** (form.bits - 1) - (0.5 if form.rotate else 1.0)
