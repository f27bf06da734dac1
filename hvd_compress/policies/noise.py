"""How far a codec's noise raises the mean square of a mean, which Adam divides by.

The figures hold where a rank's gradient is mostly sampling noise. Otherwise a part of the first
stage's noise averages out over the ranks, and the true swell is lower.
"""

from __future__ import annotations

import math

import numpy as np

from ..kernels import BLOCK
from ..plan.buckets import Plan

_FLOOR = 0.3
# From this swell on, a correction leaves Adam's steps clearly smaller than dense training's.
_LARGE_SWELL = 5


def swell_of(plan: Plan, feedback: bool, exchanges: int = 1) -> float:
    """For the sum of this many successive means, within which feedback cancels some noise."""
    swells, release = plan.codec.traits.noise_inflation, plan.codec.traits.feedback_rate * feedback
    released = release * swells[0]
    # The second term is the released share of the residual, in its steady state.
    stages = [own + (own - 1) * released / (2 - released) for own in swells]
    swell = math.prod(stages if plan.exchange == "sharded" else stages[:1])
    return 1 + (swell - 1) * sum((1 - release) ** n for n in range(exchanges)) / exchanges


def in_tensor(swell: float, size: int) -> float:
    """The swell of a tensor as a whole. Most of a partial block's noise falls in its padding."""
    tail = size % BLOCK
    return 1 + (swell - 1) * (1 - tail / max(size, 1) * (1 - (tail / BLOCK) ** 2))


def in_block(swell: float, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For blocks of this many values, the share of their squares that is noise, and their floor.

    The floor is the share of a block's average second moment that each value keeps at least. A
    quiet value's own is lost in the noise, and Adam would divide that noise by next to nothing.
    """
    excess = (swell - 1) * (filled / BLOCK) ** 2
    return excess / (1 + excess), np.minimum(excess / 2, _FLOOR)


def step_gain(swell: float) -> float:
    """How many times Adam's steps should be enlarged, if all are alike.

    The root of the swell would suit the average weight. But those that dominate their blocks have
    little noise, and would then step so far that training at dense's best rate may break down.
    """
    return min(math.pow(swell, 3 / 8), 2.0)


def rate_note(plan: Plan, feedback: bool) -> str:
    if (swell := swell_of(plan, feedback)) == 1:
        return ""
    return (
        f"Under Adam and its kin, {plan.codec.name}'s noise makes the steps up to {swell**0.5:.1f} "
        f"times smaller. Multiply dense training's learning rate by about {step_gain(swell):.1f}."
    )


def corrected_note(swell: float) -> str:
    note = "Adam is corrected for the coding noise, so keep dense training's learning rate."
    if swell < _LARGE_SWELL:
        return note
    return f"{note} Some noise remains: try 1.5 times that rate if dense training is stable at it."
