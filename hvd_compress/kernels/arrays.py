"""The few array operations that NumPy and PyTorch spell differently."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .formats import Array, CorruptPayload, Finite

_LINE = 64


def to_host(array: Any) -> np.ndarray:
    """The values as a NumPy array, shared if they already are in host memory."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def beside(array: Any, values: np.ndarray) -> Array:
    """Values from host memory, in the place where `array` is."""
    return values if isinstance(array, np.ndarray) else array.new_tensor(values)


def _aligned(raw: np.ndarray, dtype: str) -> np.ndarray:
    """Starting on a cache line keeps every vector access within one line."""
    start = -raw.ctypes.data % _LINE
    return raw[start : start + len(raw) - _LINE].view(dtype)


class Arrays:
    """NumPy's spelling. `xp` is the module to use for all that both spell alike."""

    xp: Any = np
    place = "host"

    def empty(self, size: int, dtype: str = "float32") -> Array:
        return _aligned(np.empty(size * np.dtype(dtype).itemsize + _LINE, np.uint8), dtype)

    def zeros(self, size: int, dtype: str = "float32") -> Array:
        return _aligned(np.zeros(size * np.dtype(dtype).itemsize + _LINE, np.uint8), dtype)

    def arena(self, sizes: Sequence[int]) -> list[Array]:
        """Float32 zeros of these sizes, as views of one array, each starting on a cache line."""
        values = _LINE // 4
        starts = [0, *itertools.accumulate(-(-size // values) * values for size in sizes)]
        whole = self.zeros(starts[-1])
        return [whole[start : start + size] for start, size in zip(starts, sizes)]

    def flat(self, array: Array) -> Array:
        """A flat view of a contiguous gradient or weight."""
        return array.reshape(-1)

    def arange(self, size: int) -> Array:
        return np.arange(size, dtype=np.int64)

    def adopt(self, array: Array) -> Array:
        """The same values where this back end keeps its arrays."""
        return to_host(array)

    def upload(self, values: np.ndarray) -> Array:
        """Like `adopt`, for a few values within a step. It does not wait for a device."""
        return values

    def fetch(self, finite: Finite, *arrays: Array) -> tuple[bool, list[np.ndarray]]:
        """A verdict and some uint8 arrays in host memory, for one wait for a device."""
        return bool(finite), list(arrays)

    def follow(self) -> None:
        """On a device, put what is queued from now on behind all that was queued before."""

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def bitcast(self, array: Array, dtype: str) -> Array:
        """The bytes of the last axis read as another type."""
        return np.ascontiguousarray(array).view(dtype)

    def divide(self, array: Array, number: float) -> Array:
        """A correctly rounded quotient, not a product with the reciprocal."""
        return array / np.float32(number)

    def largest(self, keys: Array, k: int) -> Array:
        """The rising positions of the k largest of these distinct keys."""
        return np.sort(np.argpartition(keys, -k)[-k:])

    def surely(self, condition: Finite) -> bool:
        """Whether a condition is known to hold, without waiting for a device."""
        return bool(condition)

    def require(self, valid: Array, fault: str) -> None:
        """Refuse a payload unless all of `valid` holds."""
        if not valid.all():
            raise CorruptPayload(f"corrupt payload: {fault}")

    def matmul(self, factor: Array, matrix: Array, transpose: bool) -> Array:
        """`factor @ matrix`, or `factor @ matrix.T`, for a factor of few rows."""
        return factor @ (matrix.T if transpose else matrix)
