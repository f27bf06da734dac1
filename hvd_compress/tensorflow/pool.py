"""Memory for the means that are handed to TensorFlow, which uses it without a copy."""

from __future__ import annotations

import weakref

import numpy as np

from ..kernels.arrays import Arrays

_MOST_SPARES = 2
# Below this size the allocator reuses its memory by itself.
_LEAST_BYTES = 1 << 16


class Pool:
    """Lends one tensor's memory again once nothing refers to it. New pages cost more than decoding.

    Each loan is an array of its own over that memory. Every view of it, and every tensor that
    TensorFlow makes from one, keeps that array alive, so a weak reference tells when all are gone.
    """

    def __init__(self) -> None:
        self._loans: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def take(self, size: int, dtype: np.dtype) -> np.ndarray:
        length = size * dtype.itemsize
        if length < _LEAST_BYTES:
            return np.empty(size, dtype)
        free = [memory for memory, loan in self._loans if loan() is None]
        memory = free[0] if free else Arrays().empty(length, "uint8")
        loan = np.frombuffer(memory.data, dtype)
        others = [pair for pair in self._loans if pair[0] is not memory]
        self._loans = [*others, (memory, weakref.ref(loan))][-_MOST_SPARES:]
        return loan
