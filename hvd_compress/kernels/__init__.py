"""Kernels on tables of pieces: defined portably in `portable`, and overridden in C by `native`."""

from .formats import (
    BLOCK,
    FLOATS,
    WIDTHS,
    Array,
    BlockFormat,
    CastFormat,
    CorruptPayload,
    Finite,
    Format,
    LowRankFormat,
    SparseFormat,
    Squares,
)
from .native import Native, default_threads, has_openmp, instruction_sets
from .portable import Kernels
from .table import PIECE, Table, Tensors, make_pieces

__all__ = [
    "BLOCK",
    "FLOATS",
    "PIECE",
    "WIDTHS",
    "Array",
    "BlockFormat",
    "CastFormat",
    "CorruptPayload",
    "Finite",
    "Format",
    "Kernels",
    "LowRankFormat",
    "Native",
    "SparseFormat",
    "Squares",
    "Table",
    "Tensors",
    "default_threads",
    "has_openmp",
    "instruction_sets",
    "make_pieces",
]
