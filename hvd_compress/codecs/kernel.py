"""The common part of the codecs whose work is one kernel call for a whole bucket."""

from __future__ import annotations

from ..kernels import Array, Format
from .base import Codec
from .bucket import Bucket, Context


class KernelCodec(Codec):
    on_device = True

    @property
    def _format(self) -> Format:
        raise NotImplementedError

    def payload_size(self, size: int, ctx: Context | None = None) -> int:
        size = int(size)
        return (
            self._format.payload_size(size, self._count_column(size, ctx or Context()))
            if size
            else 0
        )

    def encode_bucket(self, bucket: Bucket, payload: Array) -> None:
        bucket.kernels.encode(self._format, bucket.table, payload)

    def decode_bucket(self, bucket: Bucket, payloads: Array) -> None:
        bucket.finite = bucket.kernels.decode(self._format, bucket.table, payloads) & bucket.finite

    def recode_bucket(self, bucket: Bucket, payloads: Array, reply: Array) -> None:
        bucket.kernels.recode(self._format, bucket.table, payloads, reply)
