"""Integers of 2, 4 or 8 bits and a step a block."""

from __future__ import annotations

from .. import validation
from ..kernels import BlockFormat
from .block import BlockCodec


class QuantizeCodec(BlockCodec):
    name = "quantize"

    def __init__(self, bits: int = 4, rotate: bool = False) -> None:
        self.bits = validation.choice("bits", bits, (2, 4, 8))
        self.rotate = validation.flag("rotate", rotate)
        self._format = BlockFormat("integer", "max", self.bits, rotate=self.rotate)
