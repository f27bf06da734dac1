"""PowerSGD's exchange: two allreduces, each fused across the matrices of a bucket."""

from __future__ import annotations

import dataclasses
import itertools
import math

from ..codecs import PowerSGDCodec
from ..kernels import Array, Finite
from .buckets import Bucket, Segment, Site, allreducing, round_up, square
from .layout import Piece
from .scheduler import Rounds


@dataclasses.dataclass
class _Matrix:
    """One tensor or, batched, all of a bucket's in `copy`. The first keeps the warm factor."""

    segments: list[Segment]
    sides: tuple[int, int]
    starts: tuple[int, int]  # of each factor, in its round's buffer
    copy: Array = None
    values: Array = None
    left: Array = None
    right: Array = None


class LowRankBucket(Bucket):
    codec: PowerSGDCodec

    def __init__(self, site: Site, codec: PowerSGDCodec, name: str, pieces: list[Piece]) -> None:
        super().__init__(site, codec)
        self._batch_size = sum(piece.size for piece in pieces)
        self.segments = [Segment(self, piece, 0) for piece in pieces]
        self._matrices: dict[int, _Matrix] = {}
        ends = 0, 0
        for group in [self.segments] if codec.batched else [[s] for s in self.segments]:
            sides = codec._matrix(sum(s.size for s in group), group[0].ctx.shape)
            assert sides is not None
            copy = site.kernels.zeros(math.prod(sides)) if codec.batched else None
            self._matrices[group[0].tensor] = _Matrix(group, sides, ends, copy)
            left, right = (round_up(codec._factor_bytes(side), 4) for side in sides)
            ends = ends[0] + left, ends[1] + right
        for segment, end in zip(self.segments, itertools.accumulate(p.size for p in pieces)):
            segment.start = end - segment.size  # Its first value in a batched matrix.
        self._routes = [allreducing(site, f"{name}.{i}", ends[i], codec.wire_dtype) for i in (0, 1)]
        self.rounds, self.traffic = 2 * self._routes[0].rounds, self._routes[0].traffic
        self.payload_bytes = sum(len(route.buffer) for route in self._routes)
        self.errors: dict[str, tuple[Array, Array]] = {}
        self._sampled: dict[int, Array] = {}

    def segment_bytes(self, segment: Segment) -> int:
        if not self.codec.batched:
            return super().segment_bytes(segment)
        return self.codec._size(self._batch_size, segment.ctx) * segment.size // self._batch_size

    def put(self, segment: Segment, step: int) -> None:
        channel = segment.channel
        segment.ctx.step = step
        if channel.residual is not None:
            self.site.kernels.accumulate(channel.x, channel.residual, channel.carry)
        if not self.codec.batched:  # Project while the matrix is still in the cache.
            self._project_left(self._matrices[segment.tensor])

    def sample(self, segment: Segment, step: int) -> None:
        """The error is known only after `decode`, which leaves it in `errors`."""
        self.put(segment, step)
        self._sampled[segment.tensor] = _input(segment) * 1

    def exchange(self) -> Rounds:
        kernels, codec = self.site.kernels, self.codec
        if codec.batched:
            self._project_left(self._matrices[self.segments[0].tensor])
        rows = yield from self._routes[0].run()
        for matrix in self._matrices.values():
            matrix.left = codec._left(kernels, rows, matrix.starts[0], matrix.sides[0])
            codec._project(kernels, matrix.left, matrix.values, False, self._payload(matrix, 1))
        return (yield from self._routes[1].run())

    def decode(self, rows: Array) -> Finite:
        kernels, finite = self.site.kernels, True
        for matrix in self._matrices.values():
            right = self.codec._factor(kernels, rows, matrix.starts[1], matrix.sides[1])
            finite = self._expand(matrix, right) & finite
            if self.codec.warm_start:
                # A zero row would stay zero for good, so it keeps its last direction.
                alive = (right != 0).any(1)[:, None]
                warm = kernels.xp.where(alive, right, matrix.right).reshape(-1)
                matrix.segments[0].channel.pending["factor"] = warm
            matrix.values = None
        for tensor, offered in self._sampled.items():
            channel = self.site.channels[tensor]
            squares = square(kernels, offered - channel.out), square(kernels, offered)
            self.errors[channel.spec.key] = squares
        self._sampled.clear()
        return finite

    def _payload(self, matrix: _Matrix, side: int) -> Array:
        start = matrix.starts[side]
        return self._routes[side].buffer[
            start : start + self.codec._factor_bytes(matrix.sides[side])
        ]

    def _project_left(self, matrix: _Matrix) -> None:
        kernels, codec, first = self.site.kernels, self.codec, matrix.segments[0]
        if codec.batched:
            for s in matrix.segments:
                matrix.copy[s.start : s.start + s.size] = _input(s)
            matrix.copy[self._batch_size :] = 0
        matrix.values = (matrix.copy if codec.batched else _input(first)).reshape(matrix.sides)
        warm = first.channel.state.arrays.get("factor") if codec.warm_start else None
        matrix.right = codec._start(kernels, warm, matrix.sides[1], first.ctx)
        codec._project(kernels, matrix.right, matrix.values, True, self._payload(matrix, 0))

    def _expand(self, matrix: _Matrix, right: Array) -> Finite:
        kernels, channel = self.site.kernels, matrix.segments[0].channel
        if not self.codec.batched:
            return kernels.expand(matrix.left, right, channel.residual, channel.out)
        finite = kernels.expand(matrix.left, right, None, matrix.copy)
        for s in matrix.segments:
            s.channel.out[:] = matrix.copy[s.start : s.start + s.size]
            if s.channel.residual is not None:
                s.channel.residual -= s.channel.out
        return finite


def _input(segment: Segment) -> Array:
    channel = segment.channel
    return channel.x if channel.residual is None else channel.residual
