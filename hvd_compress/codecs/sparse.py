"""The common part of the codecs that send k of the values."""

from __future__ import annotations

import math

from .. import validation
from ..kernels import WIDTHS, Array, Kernels
from .base import Codec, Context
from .cast import send_values


class SparseCodec(Codec):
    wire_dtypes = tuple(WIDTHS)
    on_device = True

    def __init__(self, k: float) -> None:
        self.k = validation.number("k", k)
        if self.k == 0 or (self.k > 1 and not self.k.is_integer()):
            raise ValueError(f"k must be a fraction between 0 and 1 or a whole count, not {k!r}")
        if self.k >= 1:
            self.k = int(self.k)

    def _count(self, size: int, ctx: Context) -> int:
        """The piece's share of k. Every piece sends something, or it would never be heard."""
        if self.k < 1:
            return max(1, round(self.k * size))
        whole = math.prod(ctx.shape) if ctx.shape else size
        return min(size, -(-int(self.k) * size // whole))

    def _send(
        self, kernels: Kernels, values: Array, positions: Array, residual: Array, payload: Array
    ) -> None:
        """Write the values, and leave at their positions in the residual only their rounding."""
        if residual is None:
            kernels.narrow(self.wire_dtype, values, payload)
        else:
            residual[positions] = values - send_values(kernels, self.wire_dtype, values, payload)
