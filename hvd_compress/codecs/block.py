"""The common part of the codecs that send a scale and a few bits a value for each block."""

from __future__ import annotations

from ..kernels import BLOCK, Array, BlockFormat, Finite, Kernels
from .base import Codec, Context


class BlockCodec(Codec):
    """Random draws depend on a block's place in its tensor, not on how the tensor was split."""

    on_device = True
    # Rotations are shared, so that a mean takes one inverse transform. Dithering is not.
    _draws_per_rank = False
    _format: BlockFormat

    def _size(self, size: int, ctx: Context) -> int:
        return self._format.payload_size(size)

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
        key, first = self._key(ctx, self._draws_per_rank * ctx.rank), ctx.offset // BLOCK
        kernels.encode_blocks(self._format, key, first, x, residual, carry, release, payload)

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        first = ctx.offset // BLOCK
        return kernels.decode_blocks(self._format, self._key(ctx), first, rows, start, out)
