"""The k values of largest magnitude, then their positions."""

from __future__ import annotations

from ..kernels import WIDTHS, Array, Finite, Kernels
from ..kernels.formats import position_layout
from .base import Context
from .sparse import SparseCodec


class TopKCodec(SparseCodec):
    """NaN and infinity count as largest, so they always reach the other ranks."""

    name = "topk"

    def _size(self, size: int, ctx: Context) -> int:
        k = self._count(size, ctx)
        return k * WIDTHS[self.wire_dtype] + position_layout(size, k)[0]

    def _encode(
        self,
        kernels: Kernels,
        x: Array,
        residual: Array | None,
        carry: float,
        release: float,
        payload: Array,
        ctx: Context,
    ) -> None:
        k = self._count(len(x), ctx)
        split = k * WIDTHS[self.wire_dtype]
        positions = kernels.top_positions(x, residual, carry, k)
        values = (x if residual is None else residual)[positions]
        self._send(kernels, values, positions, residual, payload[:split])
        kernels.pack_positions(positions, len(x), payload[split:])

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        k = self._count(len(out), ctx)
        split, end = start + k * WIDTHS[self.wire_dtype], start + self._size(len(out), ctx)
        values = kernels.empty(k)
        finite = True
        out[:] = 0
        for row in rows:
            positions = kernels.unpack_positions(row[split:end], len(out), k)
            finite = kernels.mean(self.wire_dtype, row[None], start, values) & finite
            out[positions] += kernels.divide(values, len(rows))
        return finite
