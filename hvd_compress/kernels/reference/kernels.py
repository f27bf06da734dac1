"""The kernels on a table, in array operations. c_src/hvdc.h states what each one computes.

On NumPy this is the reference that the C library is tested against. On PyTorch it is the device
back end, so nothing here reads a value back to the host. `payloads` is a matrix with one rank's
bytes in each row.
"""

from __future__ import annotations

import math

import numpy as np

from ..arrays import Arrays
from ..formats import (
    BLOCK,
    CHUNK,
    SAMPLES,
    TINY,
    TRIM_STEPS,
    WIDTHS,
    Array,
    Finite,
    Format,
    Squares,
)
from ..table import Table
from . import matrices
from .blocks import BlockCoder, as_blocks, block_sum
from .coder import Coder, Row, rows_of, with_residual
from .floats import CastCoder, LowRankCoder, SparseCoder
from .sketch import SketchCoder

#: The coder of each scheme.
CODERS: dict[str, type[Coder]] = {
    **dict.fromkeys(("sign", "integer", "linear", "natural"), BlockCoder),
    **dict.fromkeys(("top", "random"), SparseCoder),
    **{"sketch": SketchCoder, "cast": CastCoder, "low_rank": LowRankCoder},
}
_FLOAT16, _FLOAT16_OVERFLOW = list(WIDTHS).index("float16"), 65520


class Kernels(Arrays):
    """The interface of a back end, and its implementation in array operations."""

    def encode(self, form: Format, table: Table, payload: Array) -> None:
        """Encode each piece with momentum and feedback."""
        coder = CODERS[form.scheme](self, form)
        for row in rows_of(table, form):
            x, residual = self._read(row), row.state("residual")
            if row.width and residual is not None and table.tensors.step % TRIM_STEPS == 0:
                self._trim_idle(row, x, residual)
            coder.encode(row, x, residual, payload[row.span])
            if row.width:
                payload[row.marks] = coder.pack_bits(matrices.touched_rows(self, row, x))

    def measures(self, form: Format) -> bool:
        """Whether this back end has `encode_and_measure` for the format."""
        return False

    def encode_and_measure(self, form: Format, table: Table, payload: Array) -> list[Squares]:
        """Encode, and give each piece's squares from the same pass."""
        raise NotImplementedError

    def recode(self, form: Format, table: Table, payloads: Array, reply: Array) -> None:
        """Average the payloads and encode that again, with the second residuals."""
        coder = CODERS[form.scheme](self, form)
        for row, again in zip(rows_of(table, form), rows_of(table, form, stage=1)):
            # Cut off from its padding, a last block would leave the directions that are kept.
            y = self.empty(row.size + -row.size % BLOCK * (form.kept_share < 1))
            coder.decode(row, payloads, y)
            residual = None if row.state("residual") is None else table.second_residuals[row.number]
            if not row.width:
                coder.encode(again, y, residual, reply[row.span])
                continue
            reply[row.marks] = marks = matrices.joined_marks(row, payloads)
            untouched, where = matrices.untouched(self, row, marks), self.xp.where
            if residual is not None:
                kept = y[: row.size] + row.factor("residual_scale") * residual
                residual[:] = where(untouched, 0, residual)
            if form.kept_share == 1:
                y = where(untouched, 0, y)
            coder.encode(again, y, residual, reply[row.span])
            if residual is not None:
                residual[:] = where(untouched, kept, residual)

    def decode(self, form: Format, table: Table, payloads: Array) -> Finite:
        """Average the payloads into the means, add the decay, and say whether all is finite."""
        finite: Finite = True
        coder = CODERS[form.scheme](self, form)
        for row in rows_of(table, form):
            valid = coder.decode(row, payloads, y := self.empty(row.size))
            if row.width:
                untouched = matrices.untouched(self, row, matrices.joined_marks(row, payloads))
                y = self._drop(untouched, y, None if row.stage else row.state("residual"), 1)
            finite = self._write(row, y) & valid & finite
        return finite

    def accumulate(self, table: Table) -> Finite:
        """Add each piece, with momentum, to its residual, and say whether the sums are finite."""
        finite: Finite = True
        for row in rows_of(table):
            total = with_residual(row, self._read(row), row.state("residual"))
            finite = self.xp.isfinite(total).all() & finite
        return finite

    def checksum(self, table: Table) -> None:
        """Only add to `table.checksums`, and to the tensors' `squares`."""
        for row in rows_of(table):
            self._measure(row, self._bound(row, "gradient"))

    def advance_decay(self, table: Table, undo: bool = False) -> None:
        """Move the momentum of the weight decay a step on or, with `undo`, a step back."""
        mu = float(np.float32(table.tensors.mu))
        for row in rows_of(table):
            decay, rate = row.state("decay"), row.factor("decay_rate")
            if decay is not None and table.tensors.arrays["weight"][row.tensor] is not None:
                gain, scale = (-rate / mu, 1 / mu) if undo else (rate, mu)
                decay[:] = self._nesterov(gain * self._bound(row, "weight"), decay, scale, 0)[0]

    def find_woken(self, table: Table) -> Finite:
        """Mark the silent values that have a gradient, and say whether there are any."""
        found: Finite = False
        coder = Coder(self, Format())
        for row in rows_of(table):
            heard = self.zeros(row.size + -row.size % 32, "uint8")
            for values in (self._bound(row, "gradient"), row.state("momentum")):
                if values is not None:
                    heard[: row.size] |= values != 0
            self._bits(row, "woken")[:] = woken = self._bits(row, "silent") & coder.pack_bits(heard)
            found = (woken != 0).any() | found
        return found

    def zero_silent(self, table: Table) -> None:
        """Zero the silent values of the means, and give what they held back to a residual."""
        coder, gain = Coder(self, Format()), float(1 / np.float32(table.tensors.factor))
        for row in rows_of(table):
            silent = coder.unpack_bits(self._bits(row, "silent"))[: row.size] > 0
            second = table.second_residuals[row.number]
            residual = row.state("residual") if second is None else second
            y = self._drop(silent, self._bound(row, "mean"), residual, gain)
            self.flat(table.tensors.arrays["mean"][row.tensor])[row.values] = y

    def sample_squares(self, table: Table, payload: Array) -> None:
        """Each piece stands for all rows or all columns of a mean. Write a float32 for each."""
        table.check_lines()
        for row in rows_of(table):
            mean, count = self.flat(table.tensors.arrays["mean"][row.tensor]), row.kept
            lines = mean.reshape(row.size, count) if row.width else mean.reshape(count, row.size).T
            steps = self.arange(samples := min(count, SAMPLES))
            places = (row.key >> 1) % count + steps * (samples if row.width else count) // samples
            values = self.cast(lines[:, places % count].T, "float32")
            first, *others = values * values
            payload[row.span] = self.bitcast(sum(others, first), "uint8")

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

    def _nesterov(self, g: Array, before: Array, scale: float, mu: float) -> tuple[Array, Array]:
        """The momentum after g, and the direction that looks one step ahead of it."""
        after = scale * before + g
        after = self.xp.where(abs(after) < TINY, 0, after)
        return after, g + mu * after

    def _bound(self, row: Row, column: str) -> Array:
        """The piece's values of a gradient or weight, as float32."""
        array = row.table.tensors.arrays[column][row.tensor]
        if array is None:
            raise ValueError(f"a tensor has no {column}")
        return self.cast(self.flat(array)[row.values], "float32")

    def _bits(self, row: Row, column: str) -> Array:
        """The piece's bytes of a tensor's bits."""
        if (words := row.table.tensors.arrays[column][row.tensor]) is None:
            raise ValueError(f"a tensor has no {column}")
        own = words[row.values.start // 32 : -(-row.values.stop // 32)]
        return own.view(self.xp.uint8)

    def _trim_idle(self, row: Row, x: Array, residual: Array) -> None:
        def squares(values: Array) -> Array:
            padded = self.xp.concatenate([values, self.zeros(-row.size % CHUNK)])
            sums = self.cast(block_sum(as_blocks(self, padded * padded)), "float64")
            return sums.reshape(-1, CHUNK // BLOCK).sum(1)

        rate = np.float32(row.table.tensors.feedback_rate) * np.float32(
            row.factor("residual_scale")
        )
        fresh, idle = squares(x), squares(self.xp.where(x == 0, residual, 0))
        trimmed = (fresh > 0) & (float(rate) ** 2 * idle > 4 * fresh)
        residual[:] = self.xp.where(trimmed[self.arange(row.size) // CHUNK] & (x == 0), 0, residual)

    def _drop(self, dropped: Array, y: Array, residual: Array | None, gain: float) -> Array:
        if residual is not None:
            residual[:] = self.xp.where(dropped, residual + gain * y, residual)
        return self.xp.where(dropped, 0, y)

    def _read(self, row: Row) -> Array:
        g, before = self._bound(row, "gradient"), row.state("momentum")
        self._measure(row, g)
        if before is None or (after := row.state("next_momentum")) is None:
            return g
        after[:], x = self._nesterov(g, before, row.factor("momentum_scale"), row.table.tensors.mu)
        return x

    def _measure(self, row: Row, g: Array) -> None:
        if (squares := row.table.tensors.squares) is not None:
            squares += self.cast(block_sum(as_blocks(self, g * g)), "float64").sum()
        if row.table.checksums is not None:
            bits = self.cast(self.bitcast(g, "int32"), "int64")
            row.table.checksums[row.number] += (bits * (2 * self.arange(row.size) + 1)).sum()

    def _write(self, row: Row, y: Array) -> Finite:
        tensors = row.table.tensors
        if (mean := tensors.arrays["mean"][row.tensor]) is None:
            return True
        finite: Finite = True
        is_half = tensors.rows["dtype"][row.tensor] == _FLOAT16
        if tensors.factor != 1 or is_half:
            y *= tensors.factor
            finite = (abs(y) < (_FLOAT16_OVERFLOW if is_half else math.inf)).all()
        if tensors.arrays["weight"][row.tensor] is not None:
            d, decay = row.factor("decay_rate") * self._bound(row, "weight"), row.state("decay")
            if decay is not None:
                d = tensors.loss_scale * self._nesterov(d, decay, tensors.mu, tensors.mu)[1]
            y += d
        target = self.flat(mean)[row.values]
        target[:] = y if tensors.veto is None else self.xp.where(tensors.veto, target, y)
        return finite
