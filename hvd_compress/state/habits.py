"""What a training loop has shown of itself. It is stored, so that a resume is bit-equal."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass
class Habits:
    """The tensors of one exchange share one of these. Norms are without the loss scale."""

    #: Whether the loop drops means that are finite.
    drops: bool = False
    #: Of the means that leave the gradients before an update, which ones the loop sums by itself.
    #: The last entry stands for all later ones.
    sums: tuple[bool, ...] = ()
    #: The norm of the gradient that was clipped last, and the share of it that was applied.
    clipped: tuple[float, ...] = ()
    #: Where only the weights show the updates: the usual norm, and how far 1 of it moves them.
    usual: tuple[float, ...] = ()
    #: The norm that the loop's own code has last left the means with, and their share in that.
    limit: tuple[float, ...] = ()

    def describe(self) -> dict[str, Any]:
        """Those that are set, in JSON's types."""
        return {k: v is True or list(v) for k, v in vars(self).items() if v}

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Habits:
        names = "clipped", "usual", "limit"
        pairs = [tuple(map(float, described.get(name, ()))) for name in names]
        for pair in pairs:
            if len(pair) not in (0, 2) or not all(0 < number < math.inf for number in pair):
                raise ValueError(f"a tensor's habits cannot be {described!r}")
        sums = tuple(map(bool, described.get("sums", ())))
        return cls(bool(described.get("drops")), sums, *pairs)
