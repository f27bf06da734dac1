"""The kernels on flat arrays, in array operations.

Arrays are flat float32 unless stated, payloads are uint8, and `rows` is a matrix with one rank's
bytes in each row.
"""

from __future__ import annotations

from .formats import TINY, WIDTHS, Array, Finite, position_layout
from .portable_blocks import random_bits
from .portable_sketch import SketchKernels


class FlatKernels(SketchKernels):
    def narrow(self, dtype: str, x: Array, payload: Array) -> None:
        """Write the bytes of x as `dtype`, rounded to nearest with ties to even."""
        if dtype == "bfloat16":
            bits = self.bitcast(x, "int32")
            rounded = bits + 0x7FFF + ((bits >> 16) & 1)
            x = self.cast(self.xp.where(self.xp.isnan(x), bits | 0x400000, rounded) >> 16, "int16")
        elif dtype == "float16":
            x = self.cast(x, dtype)
        payload[:] = self.bitcast(x, "uint8")

    def mean(self, dtype: str, rows: Array, start: int, out: Array) -> Finite:
        """Write the mean of the `dtype` arrays that begin at column `start` of each row."""
        data = rows[:, start : start + len(out) * WIDTHS[dtype]]
        if dtype == "bfloat16":
            values = self.bitcast(self.cast(self.bitcast(data, "int16"), "int32") << 16, "float32")
        else:
            values = self.cast(self.bitcast(data, dtype), "float32")
        out[:] = self.divide(sum(values[1:], values[0]), len(rows))
        return self.xp.isfinite(out).all()

    def nesterov(self, g: Array, before: Array, keep: float, mu: float) -> tuple[Array, Array]:
        """The momentum after g, and the direction that looks one step ahead of it."""
        after = keep * before + g
        after = self.xp.where(abs(after) < TINY, 0, after)
        return after, g + mu * after

    def top_positions(self, x: Array, k: int) -> Array:
        """The rising positions of the k largest magnitudes. NaN counts as largest."""
        magnitude = self.bitcast(x, "int32") & 0x7FFFFFFF
        return self.largest((self.cast(magnitude, "int64") << 32) - self.arange(len(x)), k)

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
        unary = self.zeros(8 * (length - k * low), "uint8")
        unary[(positions >> 8 * low) + self.arange(k)] = self.zeros(k, "uint8") + 1
        payload[k * low :] = self.pack_bits(unary)

    def unpack_positions(self, payload: Array, size: int, k: int) -> Array:
        xp, (_, low) = self.xp, position_layout(size, k)
        seen = xp.cumsum(self.cast(self.unpack_bits(payload[k * low :]), "int64"), 0)
        i = self.arange(k)
        plain = self.cast(payload[: k * low], "int64").reshape(k, low) << 8 * self.arange(low)
        positions = ((xp.searchsorted(seen, i + 1) - i) << 8 * low) + plain.sum(1)
        rising = (positions[1:] > positions[:-1]).all()
        self.require((seen[-1] == k) & rising & (positions[-1] < size), "impossible positions")
        return xp.clip(positions, 0, size - 1)

    def orthonormalize(self, rows: Array) -> None:
        """Gram-Schmidt on a float32 matrix. A row that depends on earlier ones becomes zero."""

        def dot(a: Array, b: Array) -> Array:
            return (self.cast(a, "float64") * b).sum()

        for index, row in enumerate(rows):
            before = dot(row, row)
            for done in 2 * list(rows[:index]):
                row -= self.cast(dot(row, done), "float32") * done
            after = dot(row, row)
            scale = self.xp.where(after <= 1e-12 * before, 0, 1 / self.xp.sqrt(after))
            row[:] = self.cast(row, "float64") * scale

    def product(self, left: Array, right: Array) -> Array:
        """left^T right, flattened, with the sums in row order."""
        total = left[0, :, None] * right[0]
        for column, row in zip(left[1:], right[1:]):
            total += column[:, None] * row
        return total.reshape(-1)
