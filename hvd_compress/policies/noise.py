"""How far a codec's noise raises the mean square of a mean, which Adam divides by.

The figures hold where a rank's gradient is mostly sampling noise. Otherwise a part of the first
stage's noise averages out over the ranks, and the true inflation is lower.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..kernels import BLOCK
from ..plan.buckets import Plan
from ..state import TensorSpec

_FLOOR = 0.3
# From this inflation on, a correction leaves Adam's steps clearly smaller than dense training's.
_LARGE_INFLATION = 5


def inflation_of(plan: Plan, feedback: bool, steps: int = 1) -> float:
    """For the sum of this many successive means, within which feedback cancels some noise."""
    factors, rate = plan.codec.traits.noise_inflation, plan.codec.traits.feedback_rate * feedback
    fed = rate * factors[0]
    # The second term is the fed share of the residual, in its steady state.
    stages = [own + (own - 1) * fed / (2 - fed) for own in factors]
    inflation = math.prod(stages if plan.exchange == "sharded" else stages[:1])
    return 1 + (inflation - 1) * sum((1 - rate) ** n for n in range(steps)) / steps


def in_tensor(inflation: float, size: int) -> float:
    """That of a whole tensor. Most of a partial block's noise falls in its padding."""
    tail = size % BLOCK
    return 1 + (inflation - 1) * (1 - tail / max(size, 1) * (1 - (tail / BLOCK) ** 2))


def in_norms(inflation: float, specs: Sequence[TensorSpec], plan: Plan) -> list[float]:
    """How many times the noise raises each tensor's norm, rounded so that few figures differ."""
    return [
        1.0 if reason else round(in_tensor(inflation, spec.whole_size or spec.size) ** 0.5, 2)
        for spec, reason in zip(specs, plan.reasons)
    ]


def in_block(inflation: float, filled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For blocks of this many values, the share of their squares that is noise, and their floor.

    The floor is the share of a block's average second moment that each value keeps at least. A
    quiet value's own is lost in the noise, and Adam would divide that noise by next to nothing.
    """
    excess = (inflation - 1) * (filled / BLOCK) ** 2
    return excess / (1 + excess), np.minimum(excess / 2, _FLOOR)


def step_gain(inflation: float) -> float:
    """How many times Adam's steps should be enlarged, if all are alike.

    The root of the inflation would suit the average weight. But those that dominate their blocks
    have little noise, and would step so far that training at dense's best rate may break down.
    """
    return min(math.pow(inflation, 3 / 8), 2.0)


def rate_note(plan: Plan, feedback: bool) -> str:
    if (inflation := inflation_of(plan, feedback)) == 1:
        return ""
    return (
        f"Under Adam and its kin, {plan.codec.name}'s noise makes the steps up to "
        f"{inflation**0.5:.1f} times smaller. Multiply dense training's learning rate by about "
        f"{step_gain(inflation):.1f}."
    )


def corrected_note(inflation: float) -> str:
    note = "Adam is corrected for the coding noise, so keep dense training's learning rate."
    if inflation < _LARGE_INFLATION:
        return note
    return f"{note} Some noise remains: try 1.5 times that rate if dense training is stable at it."
