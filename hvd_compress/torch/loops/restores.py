"""Tells when a loop has put back the weights of an earlier step, but not the compressor's state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ...exchange import Exchange
from ...policies import updates
from ...policies.clipping import SPIKE_STEPS
from ...state import Store
from .samples import Sample, versions_of

_MOST_UNREAD = 64


class Restores:
    """A device is not waited for within a backward pass, unless the weights have been written to
    since the optimizer's step. Until then their samples stay there.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._trails = store, store.trails
        self._unread: list[tuple[tuple[str, ...], Sample]] = []
        #: The weights as the last optimizer's step left them, and their counts of writes.
        self._updated: Sample | None = None
        self._versions: list[int] = []

    def note_update(self, parameters: Sequence[torch.Tensor]) -> None:
        self._updated, self._versions = Sample(parameters), versions_of(parameters)

    def found(self, exchange: Exchange, parameters: Sequence[torch.Tensor]) -> bool:
        """Call it before each step."""
        if self._trails is not self._store.trails:  # The state was loaded.
            self._trails, self._unread, self._versions = self._store.trails, [], []
        sample = Sample(parameters)
        self._unread.append((tuple(exchange.specs[index].key for index in sample.chosen), sample))
        quiet = exchange.kernels.place != "host" and self._versions == versions_of(parameters)
        if quiet and len(self._unread) < _MOST_UNREAD:
            return False
        unread, self._unread = self._unread, []
        *_, back = [self._trails.steps_back(keys, each.weights) for keys, each in unread]
        if not back or (self._updated and np.array_equal(self._updated.weights, sample.weights)):
            return False
        if self._updated:
            return updates.is_restore(exchange.habits, back, harmless=1)
        return back > 1 and updates.is_restore(exchange.habits, back, SPIKE_STEPS)
