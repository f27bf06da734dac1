"""Less than a bit a value: rotated 1-bit on a share of each block's directions."""

from __future__ import annotations

import numbers

from ..config import validation
from ..kernels import BLOCK, SketchFormat
from ..kernels.formats import SKETCH_HEAD
from .base import Traits
from .kernel import KernelCodec
from .onebit import SIGN_INFLATION, UNBIASED_RATE

_LEAST_RATIO, _MOST_RATIO = 40, 400


class SketchCodec(KernelCodec):
    """It sends the signs of as many rotated values as `ratio` allows, with an unbiased scale.

    The rotation is new at each step, so the directions that are kept are a random sample. All ranks
    and both stages take the same ones, so a mean loses nothing more by being sampled again.
    """

    name = "sketch"

    def __init__(self, ratio: float = 100) -> None:
        if isinstance(ratio, numbers.Real) and not _LEAST_RATIO <= ratio <= _MOST_RATIO:
            raise ValueError(
                f"ratio is how many times fewer bytes are sent, from {_LEAST_RATIO} to "
                f"{_MOST_RATIO}, not {ratio!r}. For about 30, use OneBit()."
            )
        self.ratio = validation.number("ratio", ratio)
        if self.ratio.is_integer():
            self.ratio = int(self.ratio)

    @property
    def traits(self) -> Traits:
        form = SketchFormat(levels=8 * (int(4 * BLOCK / self.ratio) - SKETCH_HEAD))
        inflation = SIGN_INFLATION * BLOCK / form.levels, SIGN_INFLATION
        return Traits(
            form, "fewest_bytes", UNBIASED_RATE * form.kept_share, inflation, delays=False
        )
