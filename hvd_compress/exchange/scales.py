"""A scale for each column and row of a matrix, which keeps the noise in proportion to its weights.

A rotation spreads a block's noise evenly. So each value is divided by its column's and its row's
scale before, and multiplied by them after. The scales come from the decoded means, which all ranks
have, so they cost no bytes. Those means hold noise too, but it follows the scales, and the two
settle on the gradient's own sizes together.

Ranks must find the same bits. Each sum here has a fixed order, and all else is rounded exactly.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from ..kernels import SAMPLES, SCALES_PADDING, Array, Kernels, Table, make_pieces, scaled_sides
from ..plan.buckets import Plan
from ..policies import noise
from ..state import Arenas, TensorSpec

# A floor is added to each mean square, whose average is 1. It bounds what a quiet line that turns
# loud can add to the noise of the others. It is this share of the noise inflation, since noisier
# means hold the scales in place less well.
_FLOOR = 1 / 16
# A sample of this many values counts as much as all that is known of their line.
_MEMORY = 128
# A sample counts for at most this many times a line's mean square, since a burst soon passes.
_MOST_RISE = 2
# The means are sampled in each of the first steps, and then in one of so many.
_FIRST_STEPS, _PERIOD = 16, 5


class Scales:
    """A side is all the columns of a matrix, or all its rows. A line is one of those."""

    def __init__(
        self, plan: Plan, specs: Sequence[TensorSpec], kernels: Kernels, arenas: Arenas
    ) -> None:
        self._kernels, self._arenas = kernels, arenas
        self._floor = np.float32(_FLOOR * noise.inflation_of(plan, feedback=True))
        #: Where each matrix's lines lie among all.
        self._spans: dict[int, slice] = {}
        sides, total = [], 0
        for index in plan.rotated:
            spec = specs[index]
            width, height = scaled_sides(spec.shape)
            if width:
                seed = zlib.crc32(spec.key.encode())
                sides.append((index, width, spec.size // width, 0, seed))
                sides += [(index, height, width, width, seed)] * bool(height)
                self._spans[index] = slice(total, total := total + width + height)
        tensor, size, count, of_rows, seeds = np.array(sides, np.int64).reshape(-1, 5).T
        places = {"start": 4 * (size.cumsum() - size), "length": 4 * size, "seed": seeds}
        pieces = make_pieces(tensor=tensor, size=size, count=count, width=of_rows, **places)
        self._table = Table(arenas.tensors, pieces)
        samples = np.minimum(count, SAMPLES)
        self._weights = (samples / (samples + _MEMORY)).astype(np.float32).repeat(size)
        self._sides = np.arange(len(size)).repeat(size)
        #: Each line's mean square, over the average of its side.
        self._squares = np.ones(total, np.float32)
        self._factors = kernels.zeros(2 * (total + SCALES_PADDING)).reshape(2, -1)
        padded = [slice(span.start, span.stop + SCALES_PADDING) for span in self._spans.values()]
        views = ([factors[span] for span in padded] for factors in self._factors)
        arenas.tensors.bind_scales(list(self._spans), *views)

    def fit(self) -> None:
        """Take over what the states hold. From now on, those are views of one array here."""
        for index, span in self._spans.items():
            learnt = self._arenas.states[index].learnt
            self._squares[span] = learnt.get("squares", 1)
            learnt["squares"] = self._squares[span]
        self._publish()

    def sample(self) -> Array | None:
        """If it is due in this step, the bytes of a float32 for each line of the means."""
        step = self._arenas.tensors.step
        if not self._spans or (step >= _FIRST_STEPS and step % _PERIOD):
            return None
        sample = self._kernels.empty(4 * len(self._squares), "uint8")
        self._kernels.sample_squares(self._table, sample)
        return sample

    def commit(self, sample: np.ndarray | None) -> None:
        """A line whose sample is zero has had no gradient, and keeps its scale for the next."""
        if sample is None:
            return
        squares, sides, heard = self._squares, self._sides, (sample > 0) & (sample < np.inf)
        totals = np.bincount(sides, squares * heard)

        def summing_alike(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(sides, values)
            return (values * (totals / np.where(sums, sums, 1))[sides]).astype(np.float32)

        news = summing_alike(np.where(heard, sample, 0))
        news = summing_alike(np.minimum(news, _MOST_RISE * (squares + self._floor)))
        squares += (news - squares) * (self._weights * heard)
        self._publish()

    def _publish(self) -> None:
        if self._spans:
            scales = np.sqrt((self._squares + self._floor) / (np.float32(1) + self._floor))
            self._kernels.follow()
            self._factors[:, : len(scales)] = self._kernels.upload(np.stack([scales, 1 / scales]))
            self._arenas.digest = None
