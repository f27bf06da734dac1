"""What a kernel works on: a row for each piece of a bucket, and a row for each tensor.

The rows have the layout of `hvdc_piece` and `hvdc_tensor` in c_src/hvdc.h, which describes their
columns. Binding arrays takes no Python call for each one, so small tensors cost little.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .formats import CHUNK, SCALES_PADDING, WIDTHS, Array, Format, marks_size

if TYPE_CHECKING:
    from .arrays import Arrays

_STATE = ("residual", "momentum", "next_momentum", "decay")
_SCALES, _BITS = ("scales", "inverses"), ("silent", "woken")
_ARRAYS = ("gradient", "mean", "weight", *_STATE, *_SCALES, *_BITS)
TENSOR = np.dtype(
    [(name, np.uint64) for name in _ARRAYS]
    + [(name, np.float32) for name in ("residual_scale", "momentum_scale", "decay_rate")]
    + [(name, np.int16) for name in ("dtype", "weight_dtype")]
)
_COUNTS = ("tensor", "offset", "size", "start", "length", "count", "first_block", "first_chunk")
_MATRIX = ("width", "height", "origin")
PIECE = np.dtype([(name, np.int64) for name in (*_COUNTS, *_MATRIX)] + [("seed", np.uint64)])


class _DtypeCodes(dict[object, int]):
    """The C library's number for a dtype of NumPy or PyTorch."""

    def __missing__(self, dtype: object) -> int:
        name = str(dtype).removeprefix("torch.")
        if name not in WIDTHS:
            raise ValueError(f"the kernels cannot work in {name}")
        return self.setdefault(dtype, list(WIDTHS).index(name))


_CODES = _DtypeCodes()
_NUMEL, _DATA_PTR, _IS_CONTIGUOUS = map(
    operator.methodcaller, ("numel", "data_ptr", "is_contiguous")
)


def _locate(arrays: Sequence[Any], sizes: list[int], writable: bool) -> tuple[list[int], list[int]]:
    """The addresses and dtypes of contiguous arrays of these sizes, all NumPy's or all torch's."""
    if isinstance(arrays[0], np.ndarray):
        addresses = [array.__array_interface__["data"][0] for array in arrays]
        flags = [array.flags for array in arrays]
        usable = [f.c_contiguous and f.aligned and (f.writeable or not writable) for f in flags]
        found = [array.size for array in arrays]
    else:
        addresses, found = list(map(_DATA_PTR, arrays)), list(map(_NUMEL, arrays))
        usable = list(map(_IS_CONTIGUOUS, arrays))
    if found != sizes or not all(usable):
        raise ValueError(f"expected contiguous arrays of {sizes} values, got {found}")
    return addresses, [_CODES[array.dtype] for array in arrays]


class Tensors:
    """Where each tensor's arrays are, and the numbers that all tensors share in a step.

    A bound array is kept alive, so an address in `rows` is always valid.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.rows = np.zeros(len(sizes), TENSOR)
        self.rows["residual_scale"] = 1
        self.arrays: dict[str, list[Array | None]] = {name: [None] * len(sizes) for name in _ARRAYS}
        #: How many scales each tensor has.
        self.lines = np.zeros(len(sizes), np.int64)
        self.step = 0
        self.mu = 0.0
        self.feedback_rate = self.loss_scale = self.factor = 1.0
        #: On a device, a flag there that keeps `decode` from writing the means if it is true.
        self.veto: Array | None = None
        #: If this is set, kernels that read gradients add their squares to its one float64.
        self.squares: Array | None = None

    def bind(self, column: str, indices: Sequence[int], arrays: Sequence[Array]) -> None:
        """Binding a gradient also makes it the mean, until another is bound.

        Bits come as float32 too, 32 to a word.
        """
        if not len(indices):
            return
        sizes = [self.sizes[index] for index in indices]
        if column in _BITS:
            sizes = [-(-size // 32) for size in sizes]
        elif column in _SCALES:
            sizes = (self.lines[list(indices)] + SCALES_PADDING).tolist()
        addresses, dtypes = _locate(arrays, sizes, column not in ("gradient", "weight"))
        rows, at = self.rows, np.asarray(indices)
        if column in ("gradient", "weight"):
            rows["dtype" if column == "gradient" else "weight_dtype"][at] = dtypes
        elif dtypes != (rows["dtype"][at].tolist() if column == "mean" else [0] * len(at)):
            raise ValueError(f"a {column} has the wrong dtype")
        for name in (column, "mean") if column == "gradient" else (column,):
            rows[name][at] = addresses
            bound = self.arrays[name]
            for index, array in zip(indices, arrays):
                bound[index] = array

    def bind_scales(
        self, indices: Sequence[int], scales: Sequence[Array], inverses: Sequence[Array]
    ) -> None:
        """Both end in their padding."""
        self.lines[list(indices)] = [len(array) - SCALES_PADDING for array in scales]
        self.bind("scales", indices, scales)
        self.bind("inverses", indices, inverses)

    def borrow_scales(self, other: Tensors, indices: Sequence[int]) -> None:
        """Give each of these tensors the scales of the one at its place in `indices`."""
        own = np.flatnonzero(other.lines[list(indices)]).tolist()
        scales, inverses = ([other.arrays[name][indices[i]] for i in own] for name in _SCALES)
        self.bind_scales(own, scales, inverses)

    def unbind(self, *columns: str, indices: Sequence[int] | None = None) -> None:
        """Take these columns' arrays from the given tensors, or from all."""
        for column in columns:
            if indices is None:
                self.rows[column], self.arrays[column] = 0, [None] * len(self.sizes)
                continue
            self.rows[column][list(indices)] = 0
            for index in indices:
                self.arrays[column][index] = None

    def swap(self, first: str, second: str) -> None:
        rows, arrays = self.rows, self.arrays
        rows[first], rows[second] = rows[second].copy(), rows[first].copy()
        arrays[first], arrays[second] = arrays[second], arrays[first]

    def without(self, *columns: str) -> Tensors:
        """A copy that lacks these columns, and whose gradients do not count in `squares`."""
        other = copy.copy(self)
        other.rows, other.arrays, other.squares = self.rows.copy(), dict(self.arrays), None
        other.unbind(*columns)
        return other


def make_pieces(**columns: Sequence[int] | np.ndarray | int) -> np.ndarray:
    """Rows of PIECE with these columns, of which `size` is one, and zeros in the others."""
    pieces = np.zeros(np.size(columns["size"]), PIECE)
    for name, values in columns.items():
        pieces[name] = np.array(values, PIECE[name])
    return pieces


class Table:
    """Pieces of these tensors. `stage` is 1 for a mean that was encoded again."""

    def __init__(self, tensors: Tensors, pieces: np.ndarray, stage: int = 0) -> None:
        self.tensors, self.stage = tensors, stage
        self.pieces = pieces = pieces.copy()
        chunks = -(-pieces["size"] // CHUNK)
        pieces["first_chunk"] = np.cumsum(chunks) - chunks
        self.indices: list[int] = pieces["tensor"].tolist()
        ends = pieces["offset"] + pieces["size"]
        inside = ends <= [tensors.sizes[index] for index in self.indices]
        area = pieces["width"] * pieces["height"]
        inside &= (area == 0) | (pieces["origin"] + pieces["size"] <= area)
        signs = [pieces[name] >= 0 for name in ("tensor", "offset", "start", *_MATRIX)]
        if not np.all([inside, pieces["size"] > 0, *signs]):
            raise ValueError("a piece is empty or lies outside its tensor")
        self.payload_bytes = int((pieces["start"] + pieces["length"]).max(initial=0))
        #: The largest number that divides the start of every piece's payload.
        self.alignment = int(np.gcd.reduce(pieces["start"]))
        #: If this is set, kernels that read gradients add each piece's checksum to it.
        self.checksums: Array | None = None
        self.second_residuals: list[Array | None] = [None] * len(pieces)
        self.second_addresses = np.zeros(len(pieces), np.uint64)
        self._checked: Format | None = None
        self._lines = pieces["width"] + pieces["height"] if pieces["width"].any() else None

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def counter(self) -> int:
        """With a piece's seed it makes the key of the random draws."""
        return 2 * self.tensors.step + self.stage

    def check(self, form: Format | None, *needed: str) -> None:
        """For kernels that go by addresses: the lengths fit `form`, and the `needed` are bound."""
        pieces, tensors = self.pieces, self.tensors
        if form is not None and self._checked != form:
            kinds = set(pieces[["size", "count", "width", "length"]].tolist())
            for size, count, width, length in kinds:
                marks = marks_size(size, width)
                if length != form.payload_size(size, count) + marks or (marks and not form.rotate):
                    raise ValueError(f"{size} values do not take {length} bytes as {form}")
            self._checked = form
        scaled = form is not None and self._lines is not None
        if scaled and (tensors.lines[pieces["tensor"]] < self._lines).any():
            raise ValueError("a matrix has too few scales")
        for column in needed:
            if not tensors.rows[column][pieces["tensor"]].all():
                raise ValueError(f"a tensor has no {column}")
        if "silent" in needed and (pieces["offset"] % 32).any():
            raise ValueError("a piece must begin on a whole word of its tensor's bits")

    def check_lines(self) -> None:
        """For `sample_squares`: each piece is all the rows or columns of a tensor with a mean."""
        pieces, sizes = self.pieces, np.array(self.tensors.sizes)
        whole = pieces["size"] * pieces["count"] == sizes[pieces["tensor"]]
        if not (whole & (pieces["length"] == 4 * pieces["size"])).all():
            raise ValueError("a piece's lines do not make up its tensor")
        self.check(None, "mean")

    def bind_second_residuals(self, arrays: Sequence[Array]) -> None:
        if len(self):
            addresses, dtypes = _locate(arrays, self.pieces["size"].tolist(), True)
            if any(dtypes):
                raise ValueError("second residuals must be float32")
            self.second_residuals, self.second_addresses[:] = list(arrays), addresses

    def part(self, column: str, row: int) -> Array | None:
        """A piece's values in one of its tensor's flat float32 arrays, if that is bound."""
        array, piece = self.tensors.arrays[column][self.indices[row]], self.pieces[row]
        offset = int(piece["offset"])
        return None if array is None else array[offset : offset + int(piece["size"])]

    def scratch(self, back_end: Arrays) -> Table:
        """The same pieces, each as a float32 tensor of its own that holds no values yet."""
        sizes = self.pieces["size"].tolist()
        tensors, pieces = Tensors(sizes), self.pieces.copy()
        tensors.step, tensors.feedback_rate = self.tensors.step, self.tensors.feedback_rate
        tensors.bind("gradient", range(len(sizes)), back_end.arena(sizes))
        tensors.borrow_scales(self.tensors, self.indices)
        pieces["tensor"], pieces["offset"] = range(len(sizes)), 0
        return Table(tensors, pieces, self.stage)

    def second_stage(self, means: Table) -> Table:
        """The table that encodes `means`, a scratch copy of this one, with second residuals."""
        fed = [row for row in range(len(self)) if self.part("residual", row) is not None]
        fed = [row for row in fed if self.second_residuals[row] is not None]
        means.tensors.bind("residual", fed, [self.second_residuals[row] for row in fed])
        means.tensors.rows["residual_scale"] = self.tensors.rows["residual_scale"][self.indices]
        return Table(means.tensors, means.pieces, self.stage + 1)
