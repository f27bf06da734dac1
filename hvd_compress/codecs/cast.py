"""Codecs that send every value, in 32 or 16 bits. Means are always taken in float32."""

from __future__ import annotations

from ..kernels import WIDTHS, Array, Finite, Kernels
from .base import Codec, Context


def send_values(kernels: Kernels, dtype: str, values: Array, payload: Array) -> Array:
    """Write `values` as `dtype`, and give what a receiver will read."""
    kernels.narrow(dtype, values, payload)
    sent = kernels.empty(len(values))
    kernels.mean(dtype, payload[None], 0, sent)
    return sent


class CastCodec(Codec):
    biased = False
    exchanges: tuple[str, ...] = ("allreduce", "gather", "sharded")
    default_min_bytes = 0
    on_device = True

    def _size(self, size: int, ctx: Context) -> int:
        return size * WIDTHS[self.wire_dtype]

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
        if residual is None:
            kernels.narrow(self.wire_dtype, x, payload)
        else:
            kernels.accumulate(x, residual, carry)
            residual -= send_values(kernels, self.wire_dtype, residual, payload)

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        return kernels.mean(self.wire_dtype, rows, start, out)


class ExactCodec(CastCodec):
    name = "none"


class FP16Codec(CastCodec):
    name = "fp16"
    wire_dtype = "float16"
    wire_dtypes = (wire_dtype,)


class BF16Codec(CastCodec):
    name = "bf16"
    wire_dtype = "bfloat16"
    wire_dtypes = (wire_dtype,)
