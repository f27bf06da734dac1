"""How far a codec's noise raises the mean square of a mean, which Adam divides by.

The figures hold where a rank's gradient is mostly sampling noise. Otherwise a part of the first
stage's noise averages out over the ranks, and the true inflation is lower.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from ..config.options import SMALL_BYTES
from ..kernels import BLOCK
from ..plan.buckets import Plan
from ..state import TensorSpec

# Beyond this gain, the larger noise costs more than the larger steps bring.
_MOST_GAIN = 2.5
# These set the size of a whole tensor's step, whatever its gradient.
_NORMALISING = re.compile("muon|lamb(?!d)|lars", re.IGNORECASE)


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


def masked(norms: Sequence[float], left: Mapping[int, float]) -> list[float]:
    """The same, where only these shares of some tensors' noise are left."""
    result = list(norms)
    for index, share in left.items():
        result[index] = round(math.sqrt(1 + (norms[index] * norms[index] - 1) * share), 2)
    return result


def gain_weights(specs: Sequence[TensorSpec], chooses: bool) -> np.ndarray:
    """How many values each tensor counts for in a gain. With `chooses`, the codec is `Auto`.

    A tensor's copies in other shards must get the same rate. Then only what all shards are sure to
    treat alike counts, since each finds its own small tensors, and its own choice of codec.
    """
    sizes = np.array([spec.whole_size or spec.size for spec in specs], np.int64)
    if any(spec.copied for spec in specs):
        sizes *= (4 * sizes >= SMALL_BYTES) & (not chooses)
    return sizes


def step_gain(inflations: np.ndarray, sizes: np.ndarray, exact: int) -> float:
    """The average, over all values, of how many times the noise raises their tensor's norm.

    An adaptive optimizer divides by that norm. So it takes dense training's steps if it gets the
    gradients over this gain, and a learning rate times it. The sums are of whole hundredths, so
    that no rank's order of the tensors changes a bit.
    """
    hundredths = np.rint(100 * np.minimum(inflations, _MOST_GAIN)).astype(np.int64)
    total = int(sizes.sum()) + exact
    return round((int(hundredths @ sizes) + 100 * exact) / total) / 100 if total else 1.0


def normalises(optimizer: object) -> bool:
    """Whether noise leaves its steps as large as they were, though it has an epsilon."""
    return any(_NORMALISING.search(kind.__name__) for kind in type(optimizer).__mro__)


def rate_note(plan: Plan, feedback: bool) -> str:
    if (inflation := inflation_of(plan, feedback)) == 1:
        return ""
    return (
        f"Under Adam and its kin, {plan.codec.name}'s noise makes the steps up to "
        f"{inflation**0.5:.1f} times smaller. Multiply dense training's learning rate by about "
        f"{min(inflation**0.5, _MOST_GAIN):.1f}."
    )


CORRECTED_NOTE = (
    "The optimizer's steps are corrected for the coding noise, so keep dense training's "
    "learning rate."
)
