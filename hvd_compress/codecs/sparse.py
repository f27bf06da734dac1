"""The common part of the codecs that send k of the values."""

from __future__ import annotations

import math
import numbers
import warnings

from ..config import validation
from ..kernels import WIDTHS
from .bucket import Context
from .kernel import KernelCodec


class SparseCodec(KernelCodec):
    wire_dtypes = tuple(WIDTHS)

    def __init__(self, k: float) -> None:
        self.k = validation.number("k", k)
        if self.k == 0 or (self.k > 1 and not self.k.is_integer()):
            raise ValueError(f"k must be a fraction between 0 and 1 or a whole count, not {k!r}")
        if self.k == 1 and not isinstance(k, numbers.Integral):
            warnings.warn(
                f"k={k!r} sends one value of each tensor, not all of them: from 1 on, k is a "
                "count. Write k=1 if you mean that, or a fraction below 1.",
                stacklevel=3,
            )
        if self.k >= 1:
            self.k = int(self.k)

    def _count_column(self, size: int, ctx: Context) -> int:
        """The piece's share of k. Every piece sends something, or it would never be heard."""
        if self.k < 1:
            return max(1, round(self.k * size))
        whole = int(math.prod(ctx.shape)) if ctx.shape else size
        return min(size, -(-int(self.k) * size // whole))
