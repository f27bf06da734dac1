"""k values at positions that every rank draws alike, so that payloads can be summed."""

from __future__ import annotations

import math

from ..kernels import WIDTHS, Array, Finite, Kernels
from .base import Context
from .sparse import SparseCodec


class RandomKCodec(SparseCodec):
    """Each position is drawn with chance k/n. Without feedback, values are scaled by n/k."""

    name = "randomk"
    exchanges = ("allreduce", "gather")
    _scaled = True

    def _use_feedback(self) -> None:
        self._scaled = False

    def _size(self, size: int, ctx: Context) -> int:
        return self._count(size, ctx) * WIDTHS[self.wire_dtype]

    def _positions(self, kernels: Kernels, size: int, ctx: Context) -> Array:
        key = self._key(ctx, ctx.offset)
        return kernels.random_positions(key, key % size, size, self._count(size, ctx))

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
        finite = kernels.accumulate(x, residual, carry)
        positions = self._positions(kernels, len(x), ctx)
        values = (x if residual is None else residual)[positions]
        if self._scaled and residual is None:
            values *= len(x) / len(values)
        # The sample must not hide an overflow elsewhere.
        values[:1] = kernels.xp.where(finite, values[:1], math.nan)
        self._send(kernels, values, positions, residual, payload)

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        positions = self._positions(kernels, len(out), ctx)
        values = kernels.empty(len(positions))
        finite = kernels.mean(self.wire_dtype, rows, start, values)
        out[:] = 0
        out[positions] = values
        return finite
