"""The k values of largest magnitude, then their positions."""

from __future__ import annotations

from ..kernels import SparseFormat
from .base import Traits
from .sparse import SparseCodec


class TopKCodec(SparseCodec):
    """NaN and infinity count as largest, so they always reach the other ranks."""

    name = "topk"

    @property
    def traits(self) -> Traits:
        return Traits(SparseFormat("top", self.wire_dtype))
