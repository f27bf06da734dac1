"""PowerSGD's exchange: two allreduces, each fused across the matrices of a bucket.

The products are BLAS calls, one for each matrix. Decoding is one kernel call for the bucket.
"""

from __future__ import annotations

import dataclasses
import itertools
import math

from ..codecs import Piece, PowerSGDCodec
from ..codecs.powersgd import expand
from ..kernels import Array, Finite, Squares, Table
from ..transport.group import Rounds
from .base import Mean, Reducer, StepNotes
from .errors import square
from .summed import Allreduce

# Ranks' residuals drift apart slowly, so they are pulled together once in this many steps. With
# factors of 16 bits the drift would soon swamp the mean, so after the first steps it is every step.
_LEVELLING_STEPS, _FIRST_STEPS = 64, 16


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The matrix of one tensor or, batched, of all in the bucket."""

    rows: slice  # of the bucket's table
    sides: tuple[int, int]
    spans: tuple[slice, slice]  # of each factor, in its round's buffer


@dataclasses.dataclass
class _Matrix:
    """One step's work on a matrix. Its first tensor keeps the warm start."""

    layout: _Layout
    tensor: int
    pieces: list[Piece]
    values: Array
    start: Array
    #: The mean of each round, and the orthonormal left factor.
    means: list[Array] = dataclasses.field(default_factory=list)
    left: Array = dataclasses.field(init=False)


class LowRankReducer(Reducer):
    _codec: PowerSGDCodec

    def _prepare(self, name: str) -> None:
        plan, group, kernels, codec = self.plan, self._group, self._kernels, self._codec
        sizes, ends = plan.pieces["size"].tolist(), [0, 0]
        self._layouts: list[_Layout] = []
        each = [slice(row, row + 1) for row in range(len(sizes))]
        for rows in [slice(0, None)] if codec.batched else each:
            sides = codec.sides(sum(sizes[rows]), plan.contexts[rows.start].shape)
            assert sides is not None
            left, right = (slice(end, end + codec.factor_bytes(n)) for end, n in zip(ends, sides))
            self._layouts.append(_Layout(rows, sides, (left, right)))
            ends = [4 * -(-span.stop // 4) for span in (left, right)]
        self._rounds = [
            Allreduce(group, kernels, f"{name}.{side}", ends[side], codec.wire_dtype)
            for side in (0, 1)
        ]
        self.collectives = [*self._rounds[0].collectives, *self._rounds[1].collectives]
        if codec.batched:
            self._batch = kernels.zeros(math.prod(self._layouts[0].sides))
        else:
            pieces = plan.pieces.copy()
            pieces["count"] = [layout.sides[1] for layout in self._layouts]
            pieces["length"] = [4 * codec.rank * sum(layout.sides) for layout in self._layouts]
            pieces["start"] = pieces["length"].cumsum() - pieces["length"]
            self._products = Table(self._arenas.tensors, pieces)

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        kernels, codec, pieces = self._kernels, self._codec, list(self.bucket)
        matrices = [self._project_left(layout, pieces[layout.rows]) for layout in self._layouts]
        rows = yield from self._rounds[0].run()
        for matrix in matrices:
            matrix.left = self._receive(matrix, rows) * 1
            kernels.orthonormalize(matrix.left)
            codec.project(kernels, matrix.left, matrix.values, False, self._payload(matrix, 1))
        rows = yield from self._rounds[1].run()
        for matrix in matrices:
            right = self._receive(matrix, rows)
            if codec.warm_start:  # A row that found nothing keeps its last direction.
                found = (right != 0).any(1)[:, None]
                start = kernels.xp.where(found, right, matrix.start)
                notes.factors[matrix.tensor] = start.reshape(-1)
            if notes.errors is not None:
                notes.errors.update(self._errors(matrix))
        return lambda: self._write(matrices)

    def _project_left(self, layout: _Layout, pieces: list[Piece]) -> _Matrix:
        """Project each matrix right after reading it, while it is still in the cache."""
        kernels, codec = self._kernels, self._codec
        if codec.batched:
            values = self._batch
            for piece, part in zip(pieces, self._parts(pieces)):
                part[:] = piece.read()
            values[sum(piece.size for piece in pieces) :] = 0
        else:
            values = pieces[0].read()
        tensor = self.bucket.table.indices[layout.rows.start]
        warm = self._arenas.warm_factor(tensor) if codec.warm_start else None
        start = codec.first_factor(kernels, warm, layout.sides[1], pieces[0].ctx)
        matrix = _Matrix(layout, tensor, pieces, values.reshape(layout.sides), start)
        codec.project(kernels, start, matrix.values, True, self._payload(matrix, 0))
        return matrix

    def _parts(self, pieces: list[Piece]) -> list[Array]:
        """Each piece's values in the batched matrix."""
        ends = itertools.accumulate(piece.size for piece in pieces)
        return [self._batch[end - piece.size : end] for piece, end in zip(pieces, ends)]

    def _payload(self, matrix: _Matrix, side: int) -> Array:
        return self._rounds[side].buffer[matrix.layout.spans[side]]

    def _receive(self, matrix: _Matrix, rows: Array) -> Array:
        layout, side = matrix.layout, len(matrix.means)
        start, length = layout.spans[side].start, layout.sides[side]
        mean = self._codec.mean_factor(self._kernels, rows, start, length)
        matrix.means.append(mean)
        return mean

    def _own(self, matrix: _Matrix, side: int) -> Array:
        """The factor that this rank sent."""
        payload = self._payload(matrix, side)[None]
        return self._codec.mean_factor(self._kernels, payload, 0, matrix.layout.sides[side])

    def _write(self, matrices: list[_Matrix]) -> Finite:
        kernels, codec, bucket = self._kernels, self._codec, self.bucket
        if codec.batched:
            (matrix,) = matrices
            expand(kernels, matrix.left, matrix.means[1], self._batch)
            bucket.finite = True
            for piece, mean in zip(matrix.pieces, self._parts(matrix.pieces)):
                piece.subtract(mean)
                piece.write(mean)
        else:
            factors = [side.reshape(-1) for m in matrices for side in (m.left, m.means[1])]
            payloads = kernels.bitcast(kernels.xp.concatenate(factors), "uint8")[None]
            bucket.finite = kernels.decode(codec.traits.format, self._products, payloads)
        steps, narrow = bucket.table.tensors.step + 1, codec.wire_dtype != "float32"
        if steps % _LEVELLING_STEPS == 0 or (narrow and steps >= _FIRST_STEPS):
            for matrix in matrices:
                if any(piece.feeds_back for piece in matrix.pieces):
                    self._level(matrix)
        return bucket.finite

    def _level(self, matrix: _Matrix) -> None:
        """Take out of the residual what both rounds have shown to differ from the ranks' mean.

        Only the mean of the residuals is ever sent, so where the ranks' data differ steadily, the
        residuals would grow apart without end. What is taken out sums to zero over the ranks.
        """
        kernels, xp = self._kernels, self._kernels.xp
        tall, wide = (self._own(matrix, side) - matrix.means[side] for side in (0, 1))
        tall -= kernels.matmul(kernels.matmul(tall, matrix.left, True), matrix.left, False)
        left, right = xp.concatenate([matrix.left, tall]), xp.concatenate([wide, matrix.start])
        if self._codec.batched:
            expand(kernels, left, right, self._batch)
            for piece, part in zip(matrix.pieces, self._parts(matrix.pieces)):
                piece.subtract(part)
        else:
            expand(kernels, left, right, matrix.values.reshape(-1), subtract=True)

    def _errors(self, matrix: _Matrix) -> dict[int, Squares]:
        """|M - P Q^T|^2 follows from the factors, since P is orthonormal."""
        kernels, own = self._kernels, self._own(matrix, 1).reshape(-1)
        size = square(kernels, matrix.values.reshape(-1))
        apart = square(kernels, own - matrix.means[1].reshape(-1))
        error = abs(size - square(kernels, own) + apart)
        total = sum(piece.size for piece in matrix.pieces)
        tensors = self.bucket.table.indices[matrix.layout.rows]
        shares = [piece.size / total for piece in matrix.pieces]
        return {index: (error * share, size * share) for index, share in zip(tensors, shares)}
