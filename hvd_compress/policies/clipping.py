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


def follow(habits: Habits, norm: float, share: float) -> float:
    """Take note of a step, and give the factor for the residuals that it leaves.

    `norm` is that of the ranks' own gradients, and the loop has applied `share` of their mean.
    While large gradients keep coming, the clip scales what the residuals send with them. Once they
    end it no longer would, so the residuals are scaled instead.
    """
    if not (0 < norm < math.inf and share > 0):
        return 1
    level, before = habits.clipped or (0, 1)
    factor = 1.0
    # The same share of another norm is a division by a constant, which holds for residuals too.
    if _JUMP * norm < level and not math.isclose(share, before, rel_tol=1e-3):
        factor, level = 2.0 ** round(math.log2(max(before, norm / level))), 0
    if _FADE * level > norm:
        habits.clipped = _FADE * level, before
    else:
        habits.clipped = (norm, share) if share < _CLIPPED else ()
    return factor


def share_by_weights(habits: Habits, norm: float, gain: float) -> float:
    """The share of a mean that was applied, if only its `gain` on the weights can be seen."""
    if not (0 < norm < math.inf and 0 < gain < math.inf):
        return 1
    level, usual = habits.usual or (norm, gain)
    if norm <= _JUMP * level:
        habits.usual = norm, max(gain, _FADE * usual)  # What a burst has left is clipped too.
        return 1
    habits.usual = level / _FADE**0.5, usual  # A lasting rise becomes usual.
    return min(gain / usual, 1)


def confine_infinity(means: Iterable[Array]) -> None:
    """Turn the NaNs that a codec has made of an infinity into zeros, and one infinity.

    Every test for overflow still finds it, and clipping by value mends it as in dense training.
    """
    for mean in means:
        flat = mean.reshape(-1)
        if (spoiled := flat != flat).any():
            flat[spoiled] = 0
            flat[(spoiled * 1.0).argmax()] = math.inf
