"""k values at positions that every rank draws alike, so that payloads can be summed."""

from __future__ import annotations

from ..kernels import SparseFormat
from .base import Traits
from .bucket import Context
from .sparse import SparseCodec


class RandomKCodec(SparseCodec):
    """Each position is drawn with chance k/n. Without feedback, values are scaled by n/k."""

    name = "randomk"
    exchanges = ("allreduce", "gather")

    @property
    def traits(self) -> Traits:
        return Traits(SparseFormat("random", self.wire_dtype, rescale=not self.feeds_back))

    def _kernel_salt(self, ctx: Context) -> int:
        """Each piece of a tensor draws its own positions."""
        return ctx.offset
