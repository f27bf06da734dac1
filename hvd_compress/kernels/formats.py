"""The types and sizes that all implementations of the kernels share."""

from __future__ import annotations

from typing import NamedTuple, SupportsFloat, Union

import numpy as np

BLOCK = 512
# The values in one unit of work for a thread.
CHUNK = 4096
# The bytes of a sketch's scale, which is a bfloat16.
SKETCH_HEAD = 2
# Bytes a value, in the order of the C library's constants.
WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
# Magnitudes below this are sent as zero, so that idle state never decays into slow denormals.
TINY = 2.0**-100

# On a device, tensors take the place of these arrays. `Arrays` hides where their spellings differ.
Array = np.ndarray
# Whether a result is finite. On a device it is a scalar there, so that nothing waits for it.
Finite = Union[bool, np.bool_]
# The squared norms of a coding error and of what was coded, maybe on a device.
Squares = tuple[SupportsFloat, SupportsFloat]


class CorruptPayload(ValueError):
    """Bytes that no encoder of this codec could have written."""


class BlockFormat(NamedTuple):
    """How each block becomes a scale and `bits` bits a value. See `hvdc_format`."""

    scheme: str  # sign, integer, linear, natural or sketch
    scale: str  # unit, mean, unbiased, max or l2
    bits: int
    levels: int = 0  # for a sketch, how many values it keeps
    rotate: bool = False
    shrink: bool = False

    @property
    def block_bytes(self) -> int:
        if self.scheme == "sketch":
            return SKETCH_HEAD + self.levels // 8
        return 4 + BLOCK // 8 * self.bits

    def payload_size(self, size: int, count: int = 0) -> int:
        return -(-size // BLOCK) * self.block_bytes


class CastFormat(NamedTuple):
    """Every value, as `dtype`."""

    dtype: str

    def payload_size(self, size: int, count: int = 0) -> int:
        return size * WIDTHS[self.dtype]


class SparseFormat(NamedTuple):
    """A piece's `count` values as `dtype`: the largest with their positions, or random ones."""

    scheme: str  # top or random
    dtype: str
    rescale: bool = False  # whether a sample without a residual is multiplied by size / count

    def payload_size(self, size: int, count: int) -> int:
        if not 0 < count <= size:
            raise ValueError(f"cannot choose {count} of {size} positions")
        positions = position_layout(size, count)[0] if self.scheme == "top" else 0
        return count * WIDTHS[self.dtype] + positions


class LowRankFormat(NamedTuple):
    """The float32 factors of a matrix whose width is the piece's `count`. It is only decoded."""

    rank: int

    def payload_size(self, size: int, count: int) -> int:
        return 4 * self.rank * (-(-size // count) + count)


Format = Union[BlockFormat, CastFormat, SparseFormat, LowRankFormat]
FLOATS = CastFormat("float32")


def split_mix(seed: int, counter: int) -> int:
    """64 random bits from a seed and a counter, by SplitMix64."""
    mask = (1 << 64) - 1
    z = (seed + counter * 0x9E3779B97F4A7C15) & mask
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & mask
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & mask
    return z ^ (z >> 31)


def position_layout(size: int, k: int) -> tuple[int, int]:
    """The fewest bytes that code k rising positions, and how many a position are stored plainly."""
    return min((k * low + (k + ((size - 1) >> 8 * low) + 7) // 8, low) for low in range(5))
