"""A digest of a weight's values, which stored state carries so that it is used with no others.

Marks are a part of the stored format, so neither function may change.
"""

from __future__ import annotations

import hashlib

import numpy as np

_VALUES, _STRIDE = 256, 2654435761  # A prime stride falls on no one row or column.


def positions(size: int) -> np.ndarray:
    """Which values of a flattened weight are read."""
    return np.arange(min(size, _VALUES), dtype=np.int64) * _STRIDE % max(size, 1)


def digest(values: np.ndarray, total: int) -> str:
    """`total` is the sum of all the weight's float32 values, read as integers that wrap around.

    It shows a change in any one value, and those at the `positions` show their order.
    """
    data = values.astype("<f4").tobytes() + (total % 2**32).to_bytes(4, "little")
    return hashlib.blake2b(data, digest_size=8).hexdigest()
