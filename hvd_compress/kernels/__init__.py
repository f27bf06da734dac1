"""Kernels on tables of pieces. `reference` defines them, and each back end overrides that."""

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
    SketchFormat,
    SparseFormat,
    Squares,
)
from .native import Native, default_threads, has_openmp, instruction_sets
from .reference import Kernels
from .table import PIECE, Table, Tensors, make_pieces
