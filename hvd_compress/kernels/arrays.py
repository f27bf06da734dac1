"""The few array operations that NumPy and PyTorch spell differently."""

from __future__ import annotations

from typing import Any

import numpy as np

from .formats import Array, CorruptPayload


def to_host(array: Array) -> np.ndarray:
    """The values as a NumPy array, shared if they already are in host memory."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


class Arrays:
    """NumPy's spelling. `xp` is the module to use for all that both spell alike."""

    xp: Any = np
    place = "host"

    def empty(self, size: int, dtype: str = "float32") -> Array:
        # Starting on a cache line keeps every vector access within one line.
        length = size * np.dtype(dtype).itemsize
        raw = np.empty(length + 64, np.uint8)
        start = -raw.ctypes.data % 64
        return raw[start : start + length].view(dtype)

    def zeros(self, size: int, dtype: str = "float32") -> Array:
        array = self.empty(size, dtype)
        array[:] = 0
        return array

    def arange(self, size: int) -> Array:
        return np.arange(size, dtype=np.int64)

    def adopt(self, array: Array) -> Array:
        """The same values where this back end keeps its arrays."""
        return to_host(array)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def bitcast(self, array: Array, dtype: str) -> Array:
        """The bytes of the last axis read as another type."""
        return np.ascontiguousarray(array).view(dtype)

    def divide(self, array: Array, number: float) -> Array:
        """A correctly rounded quotient, not a product with the reciprocal."""
        return array / np.float32(number)

    def largest(self, keys: Array, k: int) -> Array:
        """The rising positions of the k largest of these distinct keys."""
        return np.sort(np.argpartition(keys, -k)[-k:])

    def require(self, valid: Array, fault: str) -> None:
        """Refuse a payload unless all of `valid` holds."""
        if not valid.all():
            raise CorruptPayload(f"corrupt payload: {fault}")

    def matmul(self, factor: Array, matrix: Array, transpose: bool) -> Array:
        """`factor @ matrix`, or `factor @ matrix.T`, for a factor of few rows."""
        return factor @ (matrix.T if transpose else matrix)
