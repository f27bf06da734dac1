"""Array kernels: declared and defined portably in `portable`, overridden in C by `native`."""

from .formats import BLOCK, WIDTHS, Array, BlockFormat, CorruptPayload, Finite
from .native import Native, default_threads, has_openmp, instruction_sets
from .portable import Kernels

__all__ = [
    "BLOCK",
    "WIDTHS",
    "Array",
    "BlockFormat",
    "CorruptPayload",
    "Finite",
    "Kernels",
    "Native",
    "default_threads",
    "has_openmp",
    "instruction_sets",
]
