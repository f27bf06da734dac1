"""What a training loop has shown of itself. It is stored, so that a resume is bit-equal."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass
class Habits:
    """The tensors of one exchange share one of these. Norms are without the loss scale."""

    #: Whether the loop has ever updated its weights, and ever dropped means that were finite.
    updates: bool = False
    drops: bool = False
    #: Of the means that leave the gradients before an update, which ones the loop sums by itself.
    #: The last entry stands for all later ones.
    sums: tuple[bool, ...] = ()
    #: The usual norm of the ranks' gradients, and for how many more steps a spike counts as recent.
    usual_norm: float = 0.0
    spike_steps: int = 0
    #: How far 1 of such a gradient moves the weights, where only they show the updates.
    usual_gain: float = 0.0
    #: The norm of the gradient that was clipped last, and the share of it that was applied.
    clipped_norm: float = 0.0
    clipped_share: float = 0.0
    #: The norm that the loop's own code last scaled the means to, their share in that, and how
    #: many other shares in a row it had scaled to the same norm.
    limit: float = 0.0
    limit_share: float = 0.0
    limit_repeats: int = 0

    def describe(self) -> dict[str, Any]:
        """Those that are set, in JSON's types."""
        return {k: list(v) if k == "sums" else v for k, v in vars(self).items() if v}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Habits:
        habits = cls(**{k: type(v)(described.get(k, v)) for k, v in vars(cls()).items()})
        if not all(0 <= v < math.inf for k, v in vars(habits).items() if k != "sums"):
            raise ValueError(f"a tensor's habits cannot be {described!r}")
        return habits
