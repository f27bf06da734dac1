"""Stochastic rounding to a few levels of each block's norm."""

from __future__ import annotations

from ..config import validation
from ..kernels import BlockFormat
from .base import Traits
from .bucket import Context
from .kernel import KernelCodec

_MOST_LEVELS = {"linear": 32767, "natural": 63}


class DitheringCodec(KernelCodec):
    name = "dithering"
    biased = False

    def __init__(self, levels: int = 7, partition: str = "linear", normalize: str = "max") -> None:
        self.partition = validation.choice("partition", partition, tuple(_MOST_LEVELS))
        self.normalize = validation.choice("normalize", normalize, ("max", "l2"))
        self.levels = validation.integer("levels", levels, 1, _MOST_LEVELS[partition] + 1)

    @property
    def traits(self) -> Traits:
        bits = 1 + self.levels.bit_length()
        # Dithering can add more noise than there was signal, and feeding that back would diverge.
        shrink = bool(self.feeds_back)
        form = BlockFormat(self.partition, self.normalize, bits, self.levels, shrink=shrink)
        return Traits(form)

    def _kernel_salt(self, ctx: Context) -> int:
        """Ranks round independently, so that their errors average out."""
        return ctx.rank
