"""The formats that send floats: all of them, a few, or two factors."""

from __future__ import annotations

import math

from ..formats import WIDTHS, Array, Finite, position_layout
from .blocks import random_bits
from .coder import Coder, Row, with_residual


class CastCoder(Coder):
    def encode(self, row: Row, x: Array, residual: Array | None, payload: Array) -> None:
        self.kernels.narrow(self.form.dtype, with_residual(row, x, residual), payload)
        if residual is not None:
            residual -= self._widen(payload, row.size)

    def decode(self, row: Row, payloads: Array, y: Array) -> Finite:
        return self.kernels.mean(self.form.dtype, payloads, row.span.start, y)

    def _widen(self, payload: Array, size: int) -> Array:
        values = self.kernels.empty(size)
        self.kernels.mean(self.form.dtype, payload[None], 0, values)
        return values


class SparseCoder(CastCoder):
    def encode(self, row: Row, x: Array, residual: Array | None, payload: Array) -> None:
        form, total = self.form, with_residual(row, x, residual)
        split = row.kept * WIDTHS[form.dtype]
        positions = self._largest(total, row.kept) if form.scheme == "top" else self._draw(row)
        values = total[positions]
        if form.scheme == "top":
            self.pack_positions(positions, row.size, payload[split:])
        else:
            if form.rescale and residual is None:
                values *= row.size / row.kept
            # The sample must not hide an overflow elsewhere.
            values[:1] = self.xp.where(self.xp.isfinite(total).all(), values[:1], math.nan)
        self.kernels.narrow(form.dtype, values, payload[:split])
        if residual is not None:
            residual[positions] = values - self._widen(payload, row.kept)

    def decode(self, row: Row, payloads: Array, y: Array) -> Finite:
        form, values, start = self.form, self.kernels.empty(row.kept), row.span.start
        y[:] = 0
        if form.scheme == "random":
            finite = self.kernels.mean(form.dtype, payloads, start, values)
            y[self._draw(row)] = values
            return finite
        finite = True
        for payload in payloads[:, row.span]:
            coded = payload[row.kept * WIDTHS[form.dtype] :]
            positions = self.unpack_positions(coded, row.size, row.kept)
            finite = self.kernels.mean(form.dtype, payload[None], 0, values) & finite
            y[positions] += self.kernels.divide(values, len(payloads))
        return finite

    def _draw(self, row: Row) -> Array:
        return self.random_positions(row.key, row.key % row.size, row.size, row.kept)

    def _largest(self, x: Array, k: int) -> Array:
        """The rising positions of the k largest magnitudes. NaN counts as largest."""
        magnitude = self.bitcast(x, "int32") & 0x7FFFFFFF
        return self.kernels.largest((self.cast(magnitude, "int64") << 32) - self.arange(len(x)), k)

    def random_positions(self, key: int, shift: int, size: int, k: int) -> Array:
        """One position from each of k strata, turned by `shift` around the end."""
        length, longer = divmod(size, k)
        i = self.arange(k)
        inside = ((random_bits(i, key) >> 1) * (length + (i < longer))) >> 31
        return (shift + i * length + self.xp.clip(i, 0, longer) + inside) % size

    def pack_positions(self, positions: Array, size: int, payload: Array) -> None:
        """Elias-Fano: each position's low bytes, then a unary code of the rest."""
        k = len(positions)
        length, low = position_layout(size, k)
        plain = (positions[:, None] >> 8 * self.arange(low)) & 0xFF
        payload[: k * low] = self.cast(plain, "uint8").reshape(-1)
        unary = self.kernels.zeros(8 * (length - k * low), "uint8")
        unary[(positions >> 8 * low) + self.arange(k)] = self.kernels.zeros(k, "uint8") + 1
        payload[k * low :] = self.pack_bits(unary)

    def unpack_positions(self, payload: Array, size: int, k: int) -> Array:
        xp, (_, low) = self.xp, position_layout(size, k)
        seen = xp.cumsum(self.cast(self.unpack_bits(payload[k * low :]), "int64"), 0)
        i = self.arange(k)
        plain = self.cast(payload[: k * low], "int64").reshape(k, low) << 8 * self.arange(low)
        positions = ((xp.searchsorted(seen, i + 1) - i) << 8 * low) + plain.sum(1)
        valid = (positions[1:] > positions[:-1]).all() & (seen[-1] == k) & (positions[-1] < size)
        self.kernels.require(valid, "impossible positions")
        return xp.clip(positions, 0, size - 1)


class LowRankCoder(Coder):
    def decode(self, row: Row, payloads: Array, y: Array) -> Finite:
        """The product of the factors, with its sums in row order."""
        factors, rank = self.bitcast(payloads[0, row.span], "float32"), self.form.rank
        split = -rank * row.kept
        left, right = (side.reshape(rank, -1) for side in (factors[:split], factors[split:]))
        total = left[0, :, None] * right[0]
        for column, line in zip(left[1:], right[1:]):
            total += column[:, None] * line
        y[:] = total.reshape(-1)[: row.size]
        if (residual := row.state("residual")) is not None:
            residual -= y
        return self.xp.isfinite(y).all()
