"""The rules that let a loop clip coded means as it would clip exact ones."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..kernels import Array
from ..state import Habits

#: A mean's norm is never taken for less than this many times smaller than it is. Otherwise what a
#: residual replays of a spike would pass the clip.
MOST_INFLATION = 3
# A loop that applies less than this share of a mean has clipped it enough to matter.
_CLIPPED = 0.7
# A norm has left its level if it is this many times larger or smaller.
_JUMP = 4
# How much of a level is left after a step, so that a burst that fades slowly is seen to end too.
_FADE = 0.9
#: For this many steps, a spike counts as recent.
SPIKE_STEPS = 8
# This many steps in a row must repeat a norm before it is taken for a threshold.
_REPEATS = 2


def follow(habits: Habits, norm: float, share: float) -> float:
    """Take note of a step, and give the factor for the residuals that it leaves.

    `norm` is that of the ranks' own gradients, and the loop has applied `share` of their mean.
    While large gradients keep coming, the clip scales what the residuals send with them. Once they
    end it no longer would, so the residuals are scaled instead.
    """
    if not (0 < norm < math.inf and share > 0):
        return 1
    if is_spike(habits, norm):
        habits.usual_norm /= _FADE**0.5  # A lasting rise becomes usual.
        habits.spike_steps = SPIKE_STEPS
    else:
        habits.usual_norm = max(norm, _FADE * habits.usual_norm)
        habits.spike_steps = max(habits.spike_steps - 1, 0)
    level, before, factor = habits.clipped_norm, habits.clipped_share, 1.0
    # The same share of another norm is a division by a constant, which holds for residuals too.
    if _JUMP * norm < level and not math.isclose(share, before, rel_tol=1e-3):
        factor, level = 2.0 ** round(math.log2(max(before, norm / level))), 0
    if _FADE * level > norm:
        habits.clipped_norm = _FADE * level
    else:
        habits.clipped_norm, habits.clipped_share = (norm, share) if share < _CLIPPED else (0, 0)
    return factor


def is_spike(habits: Habits, norm: float) -> bool:
    return 0 < _JUMP * habits.usual_norm < norm


def share_by_gain(habits: Habits, norm: float, gain: float) -> float:
    """The share of a mean that was applied, if only its `gain` on the weights can be seen."""
    if not 0 < gain < math.inf:
        return 1
    if habits.usual_gain and is_spike(habits, norm):
        return min(gain / habits.usual_gain, 1)
    habits.usual_gain = max(gain, _FADE * habits.usual_gain)  # A burst's echo is clipped too.
    return 1


def has_own_clip(habits: Habits) -> bool:
    """Whether the loop's own code has been seen to clip by norm."""
    return habits.limit_repeats >= _REPEATS


def note_limit(habits: Habits, norm: float, share: float, tolerance: float) -> bool:
    """The loop has scaled the means to this norm. Say whether it did so the last time too."""
    if not 0 < norm < math.inf:
        return False
    repeated = math.isclose(norm, habits.limit, rel_tol=tolerance)
    habits.limit_repeats = min(habits.limit_repeats + 1, _REPEATS) if repeated else 0
    habits.limit, habits.limit_share = norm, share
    return repeated


def confine_infinity(means: Iterable[Array]) -> None:
    """Turn the NaNs that a codec has made of an infinity into zeros, and one infinity.

    Every test for overflow still finds it, and clipping by value mends it as in dense training.
    """
    for mean in means:
        flat = mean.reshape(-1)
        if (spoiled := flat != flat).any():
            flat[spoiled] = 0
            flat[(spoiled * 1.0).argmax()] = math.inf
