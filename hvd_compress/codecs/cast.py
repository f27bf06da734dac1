"""Codecs that send every value, in 32 or 16 bits. Means are always taken in float32."""

from __future__ import annotations

from ..kernels import CastFormat
from .base import Traits
from .kernel import KernelCodec


class CastCodec(KernelCodec):
    biased = False
    exchanges: tuple[str, ...] = ("allreduce", "gather", "sharded")
    default_min_bytes: int | str = 0

    @property
    def traits(self) -> Traits:
        return Traits(CastFormat(self.wire_dtype), delays=False)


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


EXACT = ExactCodec()
