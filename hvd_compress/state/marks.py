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


def digest(values: np.ndarray) -> str:
    return hashlib.blake2b(values.astype("<f4").tobytes(), digest_size=8).hexdigest()
