"""Digests of the weights at the latest steps, by which a restore of earlier ones is known."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

import numpy as np

_STEPS = 1 << 16


class Trails:
    """There is one for each list of tensors whose values are sampled together."""

    def __init__(self) -> None:
        self._trails: dict[tuple[str, ...], tuple[np.ndarray, int]] = {}

    def returns(self, keys: tuple[str, ...], weights: np.ndarray) -> bool:
        """Take note of these values, and say whether they have gone back to earlier ones."""
        digests, count = self._trails.get(keys) or (np.zeros(_STEPS, np.uint64), 0)
        (digest,) = np.frombuffer(hashlib.blake2b(weights.data, digest_size=8).digest(), np.uint64)
        if digest == digests[(count - 1) % _STEPS]:
            return False
        known = bool((digests[:count] == digest).any())
        digests[count % _STEPS], self._trails[keys] = digest, (digests, count + 1)
        return known

    def forget(self, keys: Collection[str]) -> None:
        self._trails = {k: t for k, t in self._trails.items() if set(k).isdisjoint(keys)}
