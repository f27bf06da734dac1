"""The kernels on a table, in array operations. c_src/hvdc.h states what each one computes.

On NumPy this is the reference that the C library is tested against. On PyTorch it is the device
back end, so nothing here reads a value back to the host. `payloads` is a matrix with one rank's
bytes in each row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .formats import (
    BLOCK,
    WIDTHS,
    Array,
    BlockFormat,
    CastFormat,
    Finite,
    Format,
    LowRankFormat,
    SparseFormat,
    Squares,
    split_mix,
)
from .portable_blocks import block_sum
from .portable_flat import FlatKernels
from .table import Table

_FLOAT16, _FLOAT16_OVERFLOW = list(WIDTHS).index("float16"), 65520


class _Row(NamedTuple):
    """One piece of a table, in Python's numbers."""

    table: Table
    number: int
    tensor: int
    values: slice
    span: slice
    size: int
    kept: int  # the column `count`
    first_block: int
    key: int

    def state(self, column: str) -> Array | None:
        return self.table.part(column, self.number)

    def factor(self, column: str) -> float:
        return float(self.table.tensors.rows[column][self.tensor])


def _is_sketch(form: Format | None) -> bool:
    return isinstance(form, BlockFormat) and form.scheme == "sketch"


def _rows(table: Table, form: Format | None = None) -> Iterator[_Row]:
    counter = table.counter - table.stage * _is_sketch(form)
    for number, piece in enumerate(table.pieces.tolist()):
        tensor, offset, size, start, length, count, first_block, _, seed = piece
        spans = slice(offset, offset + size), slice(start, start + length)
        key = split_mix(seed, counter)
        yield _Row(table, number, tensor, *spans, size, count, first_block, key)


class Kernels(FlatKernels):
    """The interface of a back end, and its portable implementation."""

    def encode(self, form: Format, table: Table, payload: Array) -> None:
        """Encode each piece with momentum and feedback."""
        for row in _rows(table, form):
            x, residual, own = self._read(row), row.state("residual"), payload[row.span]
            if isinstance(form, BlockFormat):
                feedback = residual, row.factor("carry"), table.tensors.release
                if _is_sketch(form):
                    gain = form.levels / BLOCK if table.stage else 1.0
                    self.encode_sketch(form, row.key, row.first_block, x, *feedback, gain, own)
                else:
                    self.encode_blocks(form, row.key, row.first_block, x, *feedback, own)
            elif isinstance(form, SparseFormat):
                self._encode_sparse(form, row, self._total(row, x), own)
            elif isinstance(form, CastFormat):
                self.narrow(form.dtype, self._total(row, x), own)
                if residual is not None:
                    residual -= self._widen(form.dtype, own, row.size)
            else:
                raise ValueError(f"{form} cannot be encoded")

    def measures(self, form: Format) -> bool:
        """Whether this back end has `encode_and_measure` for the format."""
        return False

    def encode_and_measure(self, form: Format, table: Table, payload: Array) -> list[Squares]:
        """Encode, and give each piece's squares from the same pass."""
        raise NotImplementedError

    def recode(self, form: Format, table: Table, payloads: Array, reply: Array) -> None:
        """Average the payloads and encode that again, with the second residuals."""
        if isinstance(form, BlockFormat) and _is_sketch(form):
            self._recode_sketch(form, table, payloads, reply)
            return
        means = table.scratch(self)
        self.decode(form, means, payloads)
        self.encode(form, table.second_stage(means), reply)

    def decode(self, form: Format, table: Table, payloads: Array) -> Finite:
        """Average the payloads into the means, add the decay, and say whether all is finite."""
        finite: Finite = True
        for row in _rows(table, form):
            y, start = self.empty(row.size), row.span.start
            if isinstance(form, BlockFormat):
                valid = self.decode_blocks(form, row.key, row.first_block, payloads, start, y)
            elif isinstance(form, SparseFormat):
                valid = self._decode_sparse(form, row, payloads, y)
            elif isinstance(form, LowRankFormat):
                valid = self._expand(form, row, payloads[0, row.span], y)
            else:
                valid = self.mean(form.dtype, payloads, start, y)
            finite = self._write(row, y) & valid & finite
        return finite

    def accumulate(self, table: Table) -> Finite:
        """Add each piece, with momentum, to its residual, and say whether the sums are finite."""
        finite: Finite = True
        for row in _rows(table):
            finite = self.xp.isfinite(self._total(row, self._read(row))).all() & finite
        return finite

    def checksum(self, table: Table) -> None:
        """Add the checksum of each piece's gradient to `table.checksums`."""
        for row in _rows(table):
            self._add_checksum(row, self._bound(row, "gradient"))

    def advance_decay(self, table: Table, undo: bool = False) -> None:
        """Move the momentum of the weight decay a step on or, with `undo`, a step back."""
        mu = float(np.float32(table.tensors.mu))
        for row in _rows(table):
            decay, rate = row.state("decay"), row.factor("decay_rate")
            if decay is not None and table.tensors.arrays["weight"][row.tensor] is not None:
                gain, keep = (-rate / mu, 1 / mu) if undo else (rate, mu)
                decay[:] = self.nesterov(gain * self._bound(row, "weight"), decay, keep, 0)[0]

    def denoise(self, table: Table) -> None:
        """Take each block's noise out of the second moments, which are bound as the residuals."""
        xp = self.xp
        for row in _rows(table):
            if (moment := row.state("residual")) is None:
                continue
            g, v = self._blocks(self._bound(row, "gradient")), self._blocks(moment)
            noise = row.factor("carry") * block_sum(g * g)
            left = xp.where(v < noise, 0, v - noise)
            least = row.factor("keep") * block_sum(left)
            v = xp.where(xp.isfinite(noise + least), xp.where(left < least, least, left), v)
            moment[:] = v.reshape(-1)[: row.size]

    def _recode_sketch(
        self, form: BlockFormat, table: Table, payloads: Array, reply: Array
    ) -> None:
        """Cut off from its padding, a last block would leave the values that are kept."""
        for row in _rows(table, form):
            y, draws = self.empty(-(-row.size // BLOCK) * BLOCK), (row.key, row.first_block)
            self.decode_blocks(form, *draws, payloads, row.span.start, y)
            fed = row.state("residual") is not None
            residual = table.second_residuals[row.number] if fed else None
            factors = row.factor("carry"), table.tensors.release, form.levels / BLOCK
            self.encode_sketch(form, *draws, y, residual, *factors, reply[row.span])

    def _bound(self, row: _Row, column: str) -> Array:
        """The piece's values of a gradient or weight, as float32."""
        array = row.table.tensors.arrays[column][row.tensor]
        if array is None:
            raise ValueError(f"a tensor has no {column}")
        return self.cast(self.flat(array)[row.values], "float32")

    def _read(self, row: _Row) -> Array:
        g, before = self._bound(row, "gradient"), row.state("momentum")
        self._add_checksum(row, g)
        if before is None or (after := row.state("next_momentum")) is None:
            return g
        after[:], x = self.nesterov(g, before, row.factor("keep"), row.table.tensors.mu)
        return x

    def _add_checksum(self, row: _Row, g: Array) -> None:
        if row.table.checksums is not None:
            bits = self.cast(self.bitcast(g, "int32"), "int64")
            row.table.checksums[row.number] += (bits * (2 * self.arange(row.size) + 1)).sum()

    def _total(self, row: _Row, x: Array) -> Array:
        """x + carry residual, which takes the residual's place."""
        if (residual := row.state("residual")) is None:
            return x
        residual[:] = x + row.factor("carry") * residual
        return residual

    def _write(self, row: _Row, y: Array) -> Finite:
        tensors = row.table.tensors
        if (mean := tensors.arrays["mean"][row.tensor]) is None:
            return True
        if tensors.peak is not None:
            tensors.peak[:] = self.xp.maximum(tensors.peak, abs(y).max())
        finite: Finite = True
        is_half = tensors.rows["dtype"][row.tensor] == _FLOAT16
        if tensors.factor != 1 or is_half:
            y *= tensors.factor
            finite = (abs(y) < (_FLOAT16_OVERFLOW if is_half else math.inf)).all()
        if tensors.arrays["weight"][row.tensor] is not None:
            d, decay = row.factor("decay_rate") * self._bound(row, "weight"), row.state("decay")
            if decay is not None:
                d = tensors.loss_scale * self.nesterov(d, decay, tensors.mu, tensors.mu)[1]
            y += d
        target = self.flat(mean)[row.values]
        target[:] = y if tensors.veto is None else self.xp.where(tensors.veto, target, y)
        return finite

    def _widen(self, dtype: str, payload: Array, size: int) -> Array:
        values = self.empty(size)
        self.mean(dtype, payload[None], 0, values)
        return values

    def _draw(self, row: _Row) -> Array:
        return self.random_positions(row.key, row.key % row.size, row.size, row.kept)

    def _encode_sparse(self, form: SparseFormat, row: _Row, total: Array, payload: Array) -> None:
        residual, split = row.state("residual"), row.kept * WIDTHS[form.dtype]
        positions = self.top_positions(total, row.kept) if form.scheme == "top" else self._draw(row)
        values = total[positions]
        if form.scheme == "top":
            self.pack_positions(positions, row.size, payload[split:])
        else:
            if form.rescale and residual is None:
                values *= row.size / row.kept
            # The sample must not hide an overflow elsewhere.
            values[:1] = self.xp.where(self.xp.isfinite(total).all(), values[:1], math.nan)
        self.narrow(form.dtype, values, payload[:split])
        if residual is not None:
            residual[positions] = values - self._widen(form.dtype, payload, row.kept)

    def _decode_sparse(self, form: SparseFormat, row: _Row, payloads: Array, y: Array) -> Finite:
        values, start = self.empty(row.kept), row.span.start
        y[:] = 0
        if form.scheme == "random":
            finite = self.mean(form.dtype, payloads, start, values)
            y[self._draw(row)] = values
            return finite
        finite = True
        for payload in payloads[:, row.span]:
            coded = payload[row.kept * WIDTHS[form.dtype] :]
            positions = self.unpack_positions(coded, row.size, row.kept)
            finite = self.mean(form.dtype, payload[None], 0, values) & finite
            y[positions] += self.divide(values, len(payloads))
        return finite

    def _expand(self, form: LowRankFormat, row: _Row, payload: Array, y: Array) -> Finite:
        factors, split = self.bitcast(payload, "float32"), -form.rank * row.kept
        left, right = (side.reshape(form.rank, -1) for side in (factors[:split], factors[split:]))
        y[:] = self.product(left, right)[: row.size]
        if (residual := row.state("residual")) is not None:
            residual -= y
        finite: Finite = self.xp.isfinite(y).all()
        return finite
