"""Brings sampled figures to the host, with one wait for each device that holds any."""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np


def to_floats(values: Sequence[SupportsFloat]) -> list[float]:
    """Each is a number, a torch tensor of one, or has a tensor of `terms` that add up to it."""
    floats = [0.0] * len(values)
    held: dict[object, dict[int, Any]] = collections.defaultdict(dict)
    for index, value in enumerate(values):
        terms: Any = getattr(value, "terms", value)
        if hasattr(terms, "cpu"):
            held[terms.device][index] = terms.reshape(-1)
        else:
            floats[index] = float(value)
    for tensors in held.values():
        joined = sys.modules["torch"].cat(list(tensors.values())).cpu().numpy()
        parts = np.split(joined, np.cumsum(list(map(len, tensors.values()))))
        for index, part in zip(tensors, parts):
            floats[index] = float(part.sum(dtype=float))
    return floats
