"""The types and sizes that all implementations of the kernels share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

BLOCK = 512
# The values in one unit of work for a thread.
CHUNK = 4096
# The most values of a row or column whose squares are summed in one step.
SAMPLES = 64
# The floats that a kernel may read after a matrix's scales.
SCALES_PADDING = 16
# In one of so many steps, a residual is zeroed where it has outlasted its gradient.
TRIM_STEPS = 4
# Shorter rows are too many, and say too little, to have scales.
_LEAST_SCALED_ROW = 8
# The bytes of a sketch's scale, which is a bfloat16.
SKETCH_HEAD = 2
# Bytes a value, in the order of the C library's constants.
WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
# Magnitudes below this are sent as zero, so that idle state never decays into slow denormals.
TINY = 2.0**-100

# NumPy's array or torch's tensor, whichever the back end makes. They share no base class.
Array = Any
# Whether a result is finite. On a device it is a scalar there, so that nothing waits for it.
Finite = Any
# The squared norms of a coding error and of what was coded, maybe on a device.
Squares = tuple[SupportsFloat, SupportsFloat]


class CorruptPayload(ValueError):
    """Bytes that no encoder of this codec could have written."""


class Format:
    """How a piece becomes bytes. These are the fields of `hvdc_format` in c_src/hvdc.h.

    Each back end finds a format's kernels by its `scheme`, in a table of its own.
    """

    scheme: str
    scale, bits, levels, rotate, shrink = "unit", 0, 0, False, False
    dtype, rescale, rank = "float32", False, 0

    @property
    def block_bytes(self) -> int:
        return 4 + BLOCK // 8 * self.bits

    @property
    def kept_share(self) -> float:
        """Of a block's directions. Below 1, the second stage keeps those of the first."""
        return 1.0

    def payload_size(self, size: int, count: int = 0) -> int:
        return -(-size // BLOCK) * self.block_bytes


@dataclasses.dataclass(frozen=True)
class BlockFormat(Format):
    """Each block as a float32 scale and `bits` bits a value."""

    scheme: str  # sign, integer, linear or natural
    scale: str  # unit, mean, unbiased, max or l2
    bits: int
    levels: int = 0
    rotate: bool = False
    shrink: bool = False


@dataclasses.dataclass(frozen=True)
class SketchFormat(Format):
    """Each block as a bfloat16 scale and the signs of its first `levels` rotated values."""

    scheme, rotate = "sketch", True
    levels: int

    @property
    def block_bytes(self) -> int:
        return SKETCH_HEAD + self.levels // 8

    @property
    def kept_share(self) -> float:
        return self.levels / BLOCK


@dataclasses.dataclass(frozen=True)
class CastFormat(Format):
    """Every value, as `dtype`."""

    scheme = "cast"
    dtype: str

    def payload_size(self, size: int, count: int = 0) -> int:
        return size * WIDTHS[self.dtype]


@dataclasses.dataclass(frozen=True)
class SparseFormat(Format):
    """A piece's `count` values as `dtype`: the largest with their positions, or random ones."""

    scheme: str  # top or random
    dtype: str
    rescale: bool = False  # whether a sample without a residual is multiplied by size / count

    def payload_size(self, size: int, count: int = 0) -> int:
        if not 0 < count <= size:
            raise ValueError(f"cannot choose {count} of {size} positions")
        positions = position_layout(size, count)[0] if self.scheme == "top" else 0
        return count * WIDTHS[self.dtype] + positions


@dataclasses.dataclass(frozen=True)
class LowRankFormat(Format):
    """The float32 factors of a matrix whose width is the piece's `count`. It is only decoded."""

    scheme = "low_rank"
    rank: int

    def payload_size(self, size: int, count: int = 0) -> int:
        return 4 * self.rank * (-(-size // count) + count)


FLOATS = CastFormat("float32")


def scaled_sides(shape: Sequence[int]) -> tuple[int, int]:
    """How many columns and how many rows have a scale. A vector has none.

    More axes are cut where that gives the squarest matrix, which suits the kernels of any
    framework's convolutions. Where no block spans two rows, its own scale serves as its row's.
    """
    size = math.prod(shape)
    if len(shape) < 2 or not size:
        return 0, 0
    width = min((math.prod(shape[at:]) for at in range(1, len(shape))), key=lambda w: w + size // w)
    return width, size // width if width % BLOCK and width >= _LEAST_SCALED_ROW else 0


def marks_size(size: int, width: int) -> int:
    """The bytes after a piece's blocks that say which rows of each chunk were touched."""
    if not width:
        return 0
    whole, last = divmod(size - 1, CHUNK)
    return whole * (((CHUNK - 1) // width + 9) // 8) + (last // width + 9) // 8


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
