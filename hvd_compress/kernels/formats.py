"""The types and sizes that all implementations of the kernels share."""

from __future__ import annotations

from typing import Any, NamedTuple

BLOCK = 512
# Bytes a value, in the order of the C library's constants.
WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
# Magnitudes below this are sent as zero, so that idle state never decays into slow denormals.
TINY = 2.0**-100

# A NumPy array, or a tensor of the back end in use.
Array = Any
# Whether a result is finite: a bool, or a scalar on the device so that asking does not wait.
Finite = Any


class CorruptPayload(ValueError):
    """Bytes that no encoder of this codec could have written."""


class BlockFormat(NamedTuple):
    """How each block becomes a float32 scale and `bits` bits a value. See `hvdc_format`."""

    scheme: str  # sign, integer, linear or natural
    scale: str  # unit, mean, unbiased, max or l2
    bits: int
    levels: int = 0
    rotate: bool = False
    shrink: bool = False

    @property
    def block_bytes(self) -> int:
        return 4 + BLOCK // 8 * self.bits

    def payload_size(self, size: int) -> int:
        return -(-size // BLOCK) * self.block_bytes


def position_layout(size: int, k: int) -> tuple[int, int]:
    """The fewest bytes that code k rising positions, and how many a position are stored plainly."""
    return min((k * low + (k + ((size - 1) >> 8 * low) + 7) // 8, low) for low in range(5))
