"""Stochastic rounding to a few levels of each block's norm."""

from __future__ import annotations

from .. import validation
from ..kernels import BlockFormat
from .block import BlockCodec

_MOST_LEVELS = {"linear": 32767, "natural": 63}


class DitheringCodec(BlockCodec):
    name = "dithering"
    biased = False
    _draws_per_rank = True

    def __init__(self, levels: int = 7, partition: str = "linear", normalize: str = "max") -> None:
        self.partition = validation.choice("partition", partition, tuple(_MOST_LEVELS))
        self.normalize = validation.choice("normalize", normalize, ("max", "l2"))
        self.levels = validation.integer("levels", levels, 1, _MOST_LEVELS[partition] + 1)
        bits = 1 + self.levels.bit_length()
        self._format = BlockFormat(self.partition, self.normalize, bits, self.levels)

    def _use_feedback(self) -> None:
        # Dithering can add more noise than there was signal, and feeding that back would diverge.
        self._format = self._format._replace(shrink=True)
