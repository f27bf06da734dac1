"""The common part of the codecs whose work is one kernel call for a whole bucket."""

from __future__ import annotations

from ..kernels import Array
from .base import Codec
from .bucket import Bucket, Context


class KernelCodec(Codec):
    on_device = True

    def payload_size(self, size: int, ctx: Context | None = None) -> int:
        if not (size := int(size)):
            return 0
        return self.traits.format.payload_size(size, self._count_column(size, ctx or Context()))

    def encode_bucket(self, bucket: Bucket, payload: Array) -> None:
        bucket.kernels.encode(self.traits.format, bucket.table, payload)

    def decode_bucket(self, bucket: Bucket, payloads: Array) -> None:
        finite = bucket.kernels.decode(self.traits.format, bucket.table, payloads)
        bucket.finite = finite & bucket.finite

    def recode_bucket(self, bucket: Bucket, payloads: Array, reply: Array) -> None:
        bucket.kernels.recode(self.traits.format, bucket.table, payloads, reply)
