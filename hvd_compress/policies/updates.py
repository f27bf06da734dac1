"""Judges what a loop does with its means, from samples of them and of the weights.

The samples are flat float64 arrays. They are equal on all ranks, so all judge alike.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ..state import Habits
from . import clipping

# An update moves nearly all weights, so a few values of a few tensors show it.
_TENSORS, _VALUES = 8, 256
_MOST_VANISHED = 256


def sampled(indices: list[int]) -> list[int]:
    return indices[:: len(indices) // _TENSORS + 1]


@functools.lru_cache(maxsize=256)
def positions(size: int) -> np.ndarray:
    """Spread evenly, but in no rhythm with a matrix's rows."""
    steps = np.arange(count := min(size, _VALUES))
    stride = max(size // max(count, 1), 1)
    return steps * stride + steps * 7 % stride


def norm_of(values: np.ndarray) -> float:
    """Unlike BLAS, this sums in the same order on every processor."""
    return float(np.sqrt(np.square(values).sum()))


def change(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """How far the weights have moved. A NaN that stays one has not."""
    with np.errstate(invalid="ignore"):
        return np.where(now.view(np.int64) == before.view(np.int64), 0, now - before)


class Vanished:
    """The means that have left the gradients since the last update, with no weight moved.

    The loop has dropped each, or has added it to a sum of its own. Only the update shows which, and
    the next exchange cannot wait for that. So the loop is taken to do as it did the last time.
    """

    def __init__(self) -> None:
        self._means: list[np.ndarray] = []
        self._counted: list[bool] = []
        self._last_change = np.zeros(0)
        #: The habits before the weights taught the last of them.
        self._before: tuple[Habits, Habits] | None = None

    def add(self, habits: Habits, mean: np.ndarray, surely_counts: bool) -> bool:
        """Say whether this one counts."""
        known = habits.sums[: len(self._means) + 1]
        counts = surely_counts or bool(known and known[-1])
        if len(self._means) < _MOST_VANISHED:
            self._means.append(mean)
            self._counted.append(counts)
        return counts

    def learn_from_weights(
        self, habits: Habits, norm: float, change: np.ndarray, mean: np.ndarray
    ) -> tuple[float, bool]:
        """As `learn`, but it gives the share that was applied. Momentum repeats the last change."""
        before = dataclasses.replace(habits)
        last, self._last_change = self._last_change, change
        total, mistaken = self.learn(habits, change, mean, np.resize(last, len(change)))
        self._before = habits, before
        gain = norm_of(change) / (norm_of(total) or np.inf)
        return clipping.share_by_weights(habits, norm, gain), mistaken

    def unlearn(self) -> None:
        """The weights' last change was a restore, and no update."""
        if self._before:
            habits, before = self._before
            habits.sums, habits.usual, self._before = before.sums, before.usual, None

    def learn(
        self, habits: Habits, update: np.ndarray, mean: np.ndarray, *others: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Find out which of them are in an update. Values that it does not show are NaN.

        `mean` is the latest, and `others` are what else the update may consist of. The result is
        the sum that was applied, and whether one that is far larger has counted by mistake.
        """
        means, counted, self._means, self._counted = self._means, self._counted, [], []
        self._before = None
        if {len(each) for each in means} != {len(mean)}:  # Freezing changes what is sampled.
            return mean, False
        terms = np.stack([mean, *means, *others], 1)
        rows = np.isfinite(update) & np.isfinite(terms).all(1)
        terms, update = terms[rows], update[rows]
        if not (update.any() and terms[:, 0].any()):
            return mean, False
        # Means that are alike would share the fit, though the latest alone explains it.
        alone = abs((update * terms[:, 0]).sum()) > 0.9998 * norm_of(update) * norm_of(terms[:, 0])
        fit = np.eye(terms.shape[1])[0] if alone else np.linalg.lstsq(terms, update, rcond=None)[0]
        sums = [bool(part * fit[0] > fit[0] ** 2 / 4) for part in fit[1 : len(means) + 1]]
        total = sum((each for each, used in zip(means, sums) if used), mean)
        wrong = [m for m, c, used in zip(means, counted, sums) if c and not used]
        while len(sums) > 1 and sums[-1] == sums[-2]:
            sums.pop()
        habits.sums = tuple(sums) if any(sums) else ()
        return total, any(norm_of(each) > 2 * norm_of(mean) for each in wrong)
