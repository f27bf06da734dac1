"""A sign bit a value and a scale a block."""

from __future__ import annotations

import math

from ..config import validation
from ..kernels import BlockFormat
from .base import Traits
from .kernel import KernelCodec

# With an unbiased scale, a quarter of the residual a step keeps the residual as small as
# offering all of it does (variance 1.4 against 1.3 of the gradient's), at half the noise a step.
UNBIASED_RATE = 0.25
#: Unbiased signs of Gaussian values have this many times the values' mean square.
SIGN_INFLATION = math.pi / 2


class OneBitCodec(KernelCodec):
    """Rotated, the scale is |y|_2^2 / |y|_1. Otherwise it is the mean magnitude, or 1.

    The mean magnitude sends only 2/pi of the signal and feedback sends the rest late. That delay,
    not the noise, is what costs accuracy under an optimizer with momentum. All ranks rotate alike,
    so that a mean takes one inverse transform.
    """

    name = "onebit"

    def __init__(self, scaling: bool = True, rotate: bool | None = None) -> None:
        self.scaling = validation.flag("scaling", scaling)
        self.rotate = self.scaling if rotate is None else validation.flag("rotate", rotate)
        if self.rotate and not self.scaling:
            raise ValueError("rotate=True needs scaling=True: rotated signs alone carry no size")

    @property
    def traits(self) -> Traits:
        if self.rotate:
            form = BlockFormat("sign", "unbiased", 1, rotate=True)
            inflation = SIGN_INFLATION, SIGN_INFLATION
            return Traits(form, "fewest_bytes", UNBIASED_RATE, inflation, delays=False)
        form = BlockFormat("sign", "mean" if self.scaling else "unit", 1)
        return Traits(form, drops_scale=not self.scaling)
