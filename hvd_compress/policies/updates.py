"""Judges what a loop does with its means, from samples of them and of the weights.

The samples are flat float64 arrays. They are equal on all ranks, so all judge alike.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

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


def is_multiple(update: np.ndarray, mean: np.ndarray) -> bool:
    """To the rounding of 16 bits."""
    return bool(abs((update * mean).sum()) > 0.9998 * norm_of(update) * norm_of(mean))


def is_restore(habits: Habits, steps_back: int, harmless: int) -> bool:
    """Whether weights that have gone back this far have left the state behind.

    Loops also perturb their weights and put them back, and a few usual steps leave only a usual
    residual. So up to `harmless` steps count only if one of them was a spike.
    """
    since_spike = clipping.SPIKE_STEPS - habits.spike_steps
    return steps_back > harmless or (habits.spike_steps > 0 and steps_back > since_spike)


class Fit(NamedTuple):
    """What an update has shown."""

    #: The sum of the means that it holds, and whether the latest is among those.
    total: np.ndarray
    has_latest: bool = True
    #: Whether one that is far larger has counted by mistake.
    mistaken: bool = False


class Vanished:
    """The means that have left the gradients since the last update, with no weight moved.

    The loop has dropped each, or has added it to a sum of its own. Only the update shows which, and
    the next exchange cannot wait for that. So the loop is taken to do as it did the last time,
    except with a spike: if that were replayed by mistake, it could end the training.
    """

    def __init__(self) -> None:
        #: Each mean, with whether it has counted and whether it was a spike.
        self._means: list[tuple[np.ndarray, bool, bool]] = []
        self._last_change = np.zeros(0)
        #: The habits, and a copy from before the weights last taught them.
        self._taught: tuple[Habits, Habits] | None = None

    def add(self, habits: Habits, mean: np.ndarray, norm: float, expects_update: bool) -> bool:
        """Say whether this one counts."""
        spike = clipping.is_spike(habits, norm)
        counts = not expects_update or (_is_summed(habits, len(self._means)) and not spike)
        if len(self._means) < _MOST_VANISHED:
            self._means.append((mean, counts, spike))
        return counts

    def learn(
        self, habits: Habits, update: np.ndarray, latest: np.ndarray, *others: np.ndarray
    ) -> Fit:
        """Find out which of them are in an update. Values that it does not show are NaN.

        `others` are what else the update may consist of.
        """
        vanished, self._means, self._taught = self._means, [], None
        means = [latest, *(mean for mean, _, _ in vanished)]
        if not vanished or len(set(map(len, means))) > 1:  # Freezing changes what is sampled.
            return Fit(latest)
        shown = np.isfinite(update)
        if is_multiple(update[shown], latest[shown]):  # Means that are alike would share the fit.
            parts = np.eye(len(means))[0]
        else:
            parts = _least_squares(update, [*means, *others])[0][: len(means)]
        # The coefficient of a small mean is mostly noise, so the largest part sets the measure.
        unit = parts[np.argmax(abs(parts) * [norm_of(np.nan_to_num(mean)) for mean in means])]
        if not unit:
            return Fit(latest)
        has_latest, *used = (parts / unit > 1 / 4).tolist()
        # What becomes of a spike says nothing of the usual batch in its place.
        sums = [
            _is_summed(habits, place) if spike else summed
            for place, (summed, (_, _, spike)) in enumerate(zip(used, vanished))
        ]
        while len(sums) > 1 and sums[-1] == sums[-2]:
            sums.pop()
        habits.sums = tuple(sums) if any(sums) else ()
        total = np.sum([mean for mean, held in zip(means, [has_latest, *used]) if held], 0)
        wrong = [mean for (mean, counted, _), held in zip(vanished, used) if counted and not held]
        return Fit(total, has_latest, any(norm_of(mean) > 2 * norm_of(total) for mean in wrong))

    def learn_from_weights(
        self, habits: Habits, norm: float, change: np.ndarray, latest: np.ndarray
    ) -> tuple[Fit, float]:
        """As `learn`, with the share that was applied. Momentum repeats the last change.

        An adaptive optimizer bounds its steps as a clip does, so it tells nothing of the share.
        """
        before, last = dataclasses.replace(habits), np.resize(self._last_change, len(change))
        fit = self.learn(habits, change, latest, last)
        self._last_change, self._taught = change, (habits, before)
        parts, is_linear = _least_squares(change, [fit.total, last])
        if not is_linear or is_multiple(last, fit.total):  # Then the mean's own part is unknown.
            return fit, 1
        return fit, clipping.share_by_gain(habits, norm, abs(float(parts[0])))

    def unlearn(self) -> None:
        """The weights' last change was a restore, and no update."""
        if self._taught:
            (habits, before), self._taught = self._taught, None
            habits.sums, habits.usual_gain = before.sums, before.usual_gain


def _is_summed(habits: Habits, place: int) -> bool:
    return bool(habits.sums) and habits.sums[min(place, len(habits.sums) - 1)]


def _least_squares(update: np.ndarray, terms: list[np.ndarray]) -> tuple[np.ndarray, bool]:
    """Each term's coefficient, and whether they explain nearly all of the update."""
    matrix, parts = np.stack(terms, 1), np.zeros(len(terms))
    rows = np.isfinite(update) & np.isfinite(matrix).all(1)
    matrix, update = matrix[rows], update[rows]
    if update.any():
        parts = np.linalg.lstsq(matrix, update, rcond=None)[0]
    return parts, norm_of(update - (matrix * parts).sum(1)) < norm_of(update) / 10
