"""Digests of the weights at the latest steps, by which a restore of earlier ones is known."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

import numpy as np

_STEPS, _MOST_TRAILS = 1 << 16, 16


class Trails:
    """There is one for each list of tensors whose values are sampled together."""

    def __init__(self) -> None:
        self._trails: dict[tuple[str, ...], tuple[np.ndarray, int]] = {}

    def steps_back(self, keys: tuple[str, ...], weights: np.ndarray) -> int:
        """Take note of these values, and say how many others ago they were last seen.

        That is 1 if they are the latest, and 0 if they are new.
        """
        known = self._trails.pop(keys, None)
        digests, count = known or (np.zeros(_STEPS, np.uint64), 0)
        (digest,) = np.frombuffer(hashlib.blake2b(weights.data, digest_size=8).digest(), np.uint64)
        ages = (count - 1 - np.flatnonzero(digests[:count] == digest)) % _STEPS + 1
        if (back := int(ages.min()) if len(ages) else 0) != 1:
            digests[count % _STEPS], count = digest, count + 1
        self._trails[keys] = digests, count
        if len(self._trails) > _MOST_TRAILS:
            del self._trails[next(iter(self._trails))]
        return back

    def forget(self, keys: Collection[str]) -> None:
        self._trails = {k: t for k, t in self._trails.items() if set(k).isdisjoint(keys)}
