"""Finds weights that were loaded between two meetings.

Coding noise is in proportion to the change, so a jump to other weights must not be coded.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from ..loops.samples import read, values_of

# A jump is this many times as long as any other move, of this round or of so many before it.
_JUMP, _EARLIER_MOVES = 4, 32


class Jumps:
    """It follows a sample of the weights, and waits for a device only in `find`."""

    def __init__(self) -> None:
        self._last: list[torch.Tensor] = []
        self._moves: list[torch.Tensor] = []
        self._earlier = np.zeros(0)

    def note(self, weights: Sequence[torch.Tensor]) -> None:
        device = weights[0].device
        now = torch.cat([values_of(weight).to(device, torch.float32) for weight in weights])
        self._moves += [torch.linalg.vector_norm(now - last).reshape(1) for last in self._last]
        self._last = [now]

    def find(self) -> int:
        """Which move of this round was a jump, counted from 1, or 0 if none was."""
        moves = self._lengths()
        *_, second, longest = np.sort([0, 0, *self._earlier, *moves])
        found = 0 < _JUMP * second < longest and longest in moves
        return 1 + int(moves.argmax()) if found else 0

    def begin_round(self, weights: Sequence[torch.Tensor]) -> None:
        kept = np.delete(self._lengths(), [jump - 1] if (jump := self.find()) else [])
        self._earlier = np.concatenate([self._earlier, kept])[-_EARLIER_MOVES:]
        self._last, self._moves = [], []
        self.note(weights)

    def _lengths(self) -> np.ndarray:
        return np.nan_to_num(read(self._moves), posinf=0)
