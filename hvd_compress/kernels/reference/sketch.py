"""The sketch in array operations, bit for bit as c_src/kernels_sketch.h computes it."""

from __future__ import annotations

from ..formats import BLOCK, SKETCH_HEAD, Array
from .blocks import BlockCoder, as_blocks, block_sum
from .coder import Row
from .matrices import scaled

_FORWARD_STAGES = (7, 8, *range(7))


class SketchCoder(BlockCoder):
    def encode(self, row: Row, x: Array, residual: Array | None, payload: Array) -> None:
        """In the second stage x is padded, and has had the gain that makes up for the sampling."""
        xp, form, kernels = self.xp, self.form, self.kernels
        x, carried = as_blocks(kernels, x), None
        y = (form.kept_share if row.stage else 1.0) * x
        if residual is not None:
            carried = row.factor("residual_scale") * as_blocks(kernels, residual)
            y = y + row.table.tensors.feedback_rate * carried
        signs = self.signs(row.key, row.first_block, len(y))
        y = self._hadamard(scaled(kernels, row, "inverses", y) * signs, _FORWARD_STAGES)
        y[:, form.levels :] = 0
        l1 = block_sum(abs(y))
        scale = self._guard(l1, kernels.divide(block_sum(y * (1 / l1) * y), form.levels))
        bits = self.bitcast(scale, "int32")
        scale = self.bitcast((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16, "float32")
        out = payload.reshape(len(y), form.block_bytes)
        out[:, :SKETCH_HEAD] = self.bitcast(scale, "uint8")[:, -SKETCH_HEAD:]
        out[:, SKETCH_HEAD:] = self.pack_bits(xp.signbit(y[:, : form.levels])) * (scale > 0)
        if residual is not None:
            sent = self._hadamard(self._kept_values(out, scale)) * signs
            left = x + carried - scaled(kernels, row, "scales", sent)
            residual[:] = xp.where(xp.isnan(scale), 0, left).reshape(-1)[: len(residual)]

    def _rotated_share(self, blocks: Array, count: int) -> Array:
        head = self.xp.concatenate([blocks[:, :SKETCH_HEAD] * 0, blocks[:, :SKETCH_HEAD]], 1)
        return self._kept_values(blocks, self._share_of(head, count))

    def _kept_values(self, blocks: Array, scale: Array) -> Array:
        negative = self.unpack_bits(blocks[:, SKETCH_HEAD:]) > 0
        y = self.kernels.zeros(len(blocks) * BLOCK).reshape(-1, BLOCK)
        y[:, : negative.shape[1]] = self.xp.where(negative, -scale, scale)
        return y
