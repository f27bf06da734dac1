"""The sketch in array operations, bit for bit as c_src/kernels_sketch.h computes it."""

from __future__ import annotations

from .formats import BLOCK, SKETCH_HEAD, Array, BlockFormat
from .portable_blocks import BlockKernels, block_sum

_FORWARD_STAGES = (7, 8, *range(7))


class SketchKernels(BlockKernels):
    def encode_sketch(
        self,
        form: BlockFormat,
        key: int,
        first_block: int,
        x: Array,
        residual: Array | None,
        carry: float,
        release: float,
        gain: float,
        payload: Array,
    ) -> None:
        """As `encode_blocks`, but `gain` multiplies x in what is offered. x may be padded."""
        xp, x = self.xp, self._blocks(x)
        carried = None if residual is None else carry * self._blocks(residual)
        y = gain * x if carried is None else gain * x + release * carried
        signs = self._signs(key, first_block, len(y))
        y = self._hadamard(y * signs, _FORWARD_STAGES)
        y[:, form.levels :] = 0
        l1 = block_sum(abs(y))
        scale = self._guard(l1, self.divide(block_sum(y * (1 / l1) * y), form.levels))
        bits = self.bitcast(scale, "int32")
        scale = self.bitcast((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16, "float32")
        out = payload.reshape(len(y), form.block_bytes)
        out[:, :SKETCH_HEAD] = self.bitcast(scale, "uint8")[:, -SKETCH_HEAD:]
        out[:, SKETCH_HEAD:] = self.pack_bits(xp.signbit(y[:, : form.levels])) * (scale > 0)
        if residual is not None and carried is not None:
            sent = self._hadamard(self._kept_values(out, scale)) * signs
            left = x + carried - sent
            residual[:] = xp.where(xp.isnan(scale), 0, left).reshape(-1)[: len(residual)]

    def _rotated_share(self, form: BlockFormat, blocks: Array, count: int) -> Array:
        if form.scheme != "sketch":
            return super()._rotated_share(form, blocks, count)
        head = self.xp.concatenate([blocks[:, :SKETCH_HEAD] * 0, blocks[:, :SKETCH_HEAD]], 1)
        return self._kept_values(blocks, self._share_of(head, count))

    def _kept_values(self, blocks: Array, scale: Array) -> Array:
        negative = self.unpack_bits(blocks[:, SKETCH_HEAD:]) > 0
        y = self.zeros(len(blocks) * BLOCK).reshape(-1, BLOCK)
        y[:, : negative.shape[1]] = self.xp.where(negative, -scale, scale)
        return y
