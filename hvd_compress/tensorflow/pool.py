"""Memory for the means that are handed to TensorFlow, which uses it without a copy."""

from __future__ import annotations

import sys

import numpy as np

from ..feedback import TensorSpec
from ..kernels.arrays import Arrays

_MOST_SPARES = 2


class Pool:
    """Reuses an array once nothing else refers to its memory. New pages cost more than decoding."""

    def __init__(self) -> None:
        self._arrays: dict[str, list[tuple[np.ndarray, int]]] = {}

    def take(self, spec: TensorSpec) -> np.ndarray:
        """A flat float32 array of the tensor's size."""
        kept = self._arrays.setdefault(spec.key, [])
        for array, idle_count in kept:
            if sys.getrefcount(array.base) == idle_count:
                return array.view()
        array = Arrays().empty(spec.size)
        kept[:] = [*kept, (array, sys.getrefcount(array.base))][-_MOST_SPARES:]
        return array.view()
