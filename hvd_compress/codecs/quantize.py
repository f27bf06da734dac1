"""Integers of 2, 4 or 8 bits and a step a block."""

from __future__ import annotations

from ..config import validation
from ..kernels import BlockFormat
from .base import Traits
from .kernel import KernelCodec


class QuantizeCodec(KernelCodec):
    name = "quantize"

    def __init__(self, bits: int = 4, rotate: bool = False) -> None:
        self.bits = validation.choice("bits", bits, (2, 4, 8))
        self.rotate = validation.flag("rotate", rotate)

    @property
    def traits(self) -> Traits:
        form = BlockFormat("integer", "max", self.bits, rotate=self.rotate)
        return Traits(form, delays=self.bits == 2)
