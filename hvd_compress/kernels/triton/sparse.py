"""TopK and RandomK in torch operations on a whole bucket, whatever its pieces and ranks.

One launch lays the pieces' values end to end, and one writes the results back. Between them,
arrays have an entry for each value that is sent. The bytes are those of `kernels.reference`.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from .. import FLOATS, WIDTHS, CorruptPayload, Finite, SparseFormat, Table
from ..formats import position_layout, split_mix
from ..reference.blocks import random_bits

if TYPE_CHECKING:
    from .kernels import TritonKernels


class _Columns(NamedTuple):
    """Facts of each piece or, once spread, of the piece of each value that is sent."""

    size: torch.Tensor
    kept: torch.Tensor
    begin: torch.Tensor  # of its values, among the bucket's
    first: torch.Tensor  # of the values that it sends, among the bucket's
    start: torch.Tensor  # of its bytes
    low: torch.Tensor  # plain bytes a position
    unary_start: torch.Tensor  # of its unary code, in the payload
    unary_begin: torch.Tensor  # of that code, among the bucket's


class _Layout:
    """What stays the same for a table."""

    def __init__(self, kernels: TritonKernels, form: SparseFormat, table: Table) -> None:
        floats, width = table.pieces.copy(), WIDTHS[form.dtype]
        size, kept, start, length = (table.pieces[n] for n in ("size", "count", "start", "length"))
        floats["start"], floats["length"] = 4 * _before(size), 4 * size
        self.floats = Table(table.tensors, floats)
        is_top = form.scheme == "top"
        low = np.array([position_layout(*pair)[1] * is_top for pair in zip(size, kept)])
        unary = length - kept * (width + low)
        columns = size, kept, _before(size), _before(kept), start, low
        self.columns = kernels.upload(np.stack([*columns, start + length - unary, _before(unary)]))
        self.form, self.size, self.kept = form, int(size.sum()), int(kept.sum())
        self.unary, self.most_low = int(unary.sum()), int(low.max())


class _Sent:
    """For each value that is sent: its piece, that piece's facts, and its number in the piece."""

    def __init__(self, layout: _Layout) -> None:
        self.number = _arange(layout.kept, layout.columns)
        self.piece = _owners(_Columns(*layout.columns).first, self.number)
        self.of = _Columns(*layout.columns[:, self.piece])
        self.i = self.number - self.of.first
        self._width, self._most_low = WIDTHS[layout.form.dtype], layout.most_low

    def value_bytes(self) -> torch.Tensor:
        first = self.of.start + self.i * self._width
        return (first[:, None] + _arange(self._width, first)).view(-1)

    def plain_bytes(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Where each position's plain bytes are, their shifts, and masks that are 0 for none."""
        of, byte = self.of, _arange(self._most_low, self.i)
        exists = byte < of.low[:, None]
        first = of.start + of.kept * self._width + self.i * of.low
        return (first[:, None] + byte) * exists, 8 * byte, 0xFF * exists


class SparseKernels:
    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = weakref.proxy(kernels)
        self._layouts: weakref.WeakKeyDictionary[Table, _Layout] = weakref.WeakKeyDictionary()

    def encode(self, form: SparseFormat, table: Table, payload: torch.Tensor) -> None:
        if not len(table):
            return
        kernels, layout = self._kernels, self._layout(form, table, payload)
        totals, sent = kernels.empty(layout.size), _Sent(layout)
        layout.floats.checksums = table.checksums
        kernels.encode(FLOATS, layout.floats, totals.view(torch.uint8))
        fed = table.tensors.rows["residual"][table.pieces["tensor"]] != 0
        if form.scheme == "top":
            chosen = _largest(layout, sent, totals)
            values = totals[chosen]
            _pack_positions(sent, chosen - sent.of.begin, payload[: table.payload_bytes])
        else:
            chosen = self._draw(table, sent)
            values = _marked(sent, totals, totals[chosen])
            if form.rescale and not fed.all():
                gains = np.where(fed, 1, table.pieces["size"] / table.pieces["count"])
                values *= kernels.upload(gains.astype(np.float32))[sent.piece]
        wire = kernels.empty(layout.kept * WIDTHS[form.dtype], "uint8")
        kernels.narrow(form.dtype, values, wire)
        payload[sent.value_bytes()] = wire
        if fed.any():
            totals[chosen] = values - self._mean(form, wire[None])
            self._write_residuals(layout.floats, totals)

    def decode(self, form: SparseFormat, table: Table, payloads: torch.Tensor) -> Finite:
        if not len(table):
            return True
        kernels, layout = self._kernels, self._layout(form, table, payloads)
        sent, ranks = _Sent(layout), len(payloads)
        wire = payloads.index_select(1, sent.value_bytes())
        if form.scheme == "top":
            values = self._mean(form, wire.view(1, -1)).view(ranks, -1)
            # A row for each rank lets the sums go in rank order, which atomic adds would not.
            dense = kernels.zeros(ranks * layout.size).view(ranks, -1)
            chosen = sent.of.begin + _unpack_positions(layout, sent, payloads)
            dense.scatter_(1, chosen, kernels.divide(values, ranks) + 0.0)  # No zero is negative.
        else:
            dense = kernels.zeros(layout.size)[None]
            dense[0, self._draw(table, sent)] = self._mean(form, wire)
        return kernels.decode_sum(FLOATS, layout.floats, table.tensors, dense.view(torch.uint8), 1)

    def _layout(self, form: SparseFormat, table: Table, payloads: torch.Tensor) -> _Layout:
        if payloads.shape[-1] < table.payload_bytes:
            raise CorruptPayload(f"truncated payload: {table.payload_bytes} bytes are needed")
        if table not in self._layouts or self._layouts[table].form != form:
            self._layouts[table] = _Layout(self._kernels, form, table)
        return self._layouts[table]

    def _mean(self, form: SparseFormat, rows: torch.Tensor) -> torch.Tensor:
        values = self._kernels.empty(rows.shape[1] // WIDTHS[form.dtype])
        self._kernels.mean(form.dtype, rows, 0, values)
        return values

    def _draw(self, table: Table, sent: _Sent) -> torch.Tensor:
        """One value from each stratum, as `random_positions` draws them."""
        keys = np.array([split_mix(s, table.counter) for s in table.pieces["seed"].tolist()], "u8")
        both = np.stack([keys, keys % table.pieces["size"].astype(np.uint64)]).view(np.int64)
        key, shift = self._kernels.upload(both)[:, sent.piece]
        i, of = sent.i, sent.of
        length, longer = of.size // of.kept, of.size % of.kept
        inside = ((random_bits(i, key) >> 1) * (length + (i < longer))) >> 31
        return of.begin + (shift + i * length + i.minimum(longer) + inside) % of.size

    def _write_residuals(self, floats: Table, values: torch.Tensor) -> None:
        targets = floats.tensors.without("weight")
        targets.rows["mean"], targets.rows["dtype"] = targets.rows["residual"], 0
        targets.factor, targets.veto = 1.0, None
        self._kernels.decode_sum(FLOATS, floats, targets, values.view(torch.uint8)[None], 1)


def _before(lengths: np.ndarray) -> np.ndarray:
    starts: np.ndarray = np.cumsum(lengths) - lengths
    return starts


def _arange(size: int, beside: torch.Tensor) -> torch.Tensor:
    return torch.arange(size, device=beside.device)


def _owners(begins: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """The run that each number lies in."""
    return torch.searchsorted(begins, numbers, right=True) - 1


def _largest(layout: _Layout, sent: _Sent, totals: torch.Tensor) -> torch.Tensor:
    """One stable sort orders the values by piece, and then by falling magnitude."""
    keys = _owners(_Columns(*layout.columns).begin, _arange(layout.size, totals)) << 31
    keys -= totals.view(torch.int32) & 0x7FFFFFFF
    return keys.argsort(stable=True)[sent.of.begin + sent.i].sort().values


def _marked(sent: _Sent, totals: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A sample must not hide an overflow elsewhere in its piece, so its first value is NaN then."""
    seen = torch.nn.functional.pad((~totals.isfinite()).cumsum(0), (1, 0))
    spoiled = seen[sent.of.begin + sent.of.size] != seen[sent.of.begin]
    return values.masked_fill(spoiled & (sent.i == 0), math.nan)


def _pack_positions(sent: _Sent, positions: torch.Tensor, payload: torch.Tensor) -> None:
    places, shifts, masks = sent.plain_bytes()
    bit = (positions >> 8 * sent.of.low) + sent.i
    places = torch.cat([places.view(-1), sent.of.unary_start + (bit >> 3)])
    parts = torch.cat([((positions[:, None] >> shifts) & masks).view(-1), 1 << (bit & 7)])
    payload.zero_().index_add_(0, places, parts.to(torch.uint8))


def _unpack_positions(layout: _Layout, sent: _Sent, payloads: torch.Tensor) -> torch.Tensor:
    """A row for each rank. Whatever the bytes are, each position lies within its piece."""
    columns, byte = _Columns(*layout.columns), _arange(layout.unary, payloads)
    gaps = (columns.unary_start - columns.unary_begin)[_owners(columns.unary_begin, byte)]
    bits = (payloads[:, byte + gaps, None] >> _arange(8, byte).to(torch.uint8)) & 1
    wanted = (sent.number + 1).repeat(len(payloads), 1)
    high = torch.searchsorted(bits.flatten(1).cumsum(1), wanted) - 8 * sent.of.unary_begin - sent.i
    places, shifts, masks = sent.plain_bytes()
    positions = (high << 8 * sent.of.low) + ((payloads[:, places] & masks) << shifts).sum(2)
    return positions.clamp(min=0).minimum(sent.of.size - 1)
