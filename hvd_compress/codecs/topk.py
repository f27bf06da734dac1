"""The k values of largest magnitude, then their positions."""

from __future__ import annotations

from ..kernels import SparseFormat
from .sparse import SparseCodec


class TopKCodec(SparseCodec):
    """NaN and infinity count as largest, so they always reach the other ranks."""

    name = "topk"

    @property
    def _format(self) -> SparseFormat:
        return SparseFormat("top", self.wire_dtype)
