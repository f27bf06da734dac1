"""Kernels on tables of pieces. `reference` defines them, and each back end overrides that."""

from .formats import (
    BLOCK,
    FLOATS,
    SAMPLES,
    SCALES_PADDING,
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
    marks_size,
    scaled_sides,
)
from .native import Native, default_threads, has_openmp, instruction_sets
from .reference import Kernels
from .table import PIECE, Table, Tensors, make_pieces
