"""Finds weights that were loaded or reset between two meetings.

Coding noise is in proportion to the change, so a jump to other values must not be coded.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

# A jump is a move that no optimizer has made, and that is this many times as long as three quarters
# of the others, in this round and so many before it. The last quarter may hold a spike.
_JUMP, _EARLIER_MOVES = 4, 96
_VALUES = 32
# A value that is not finite counts as this one, so that the way back from there is a jump.
_FAR = 1e15


class Jumps:
    """It follows a few values of each weight, and waits for a device only when it is asked."""

    def __init__(self) -> None:
        self._indices: list[int] = []
        self._last: torch.Tensor | None = None
        #: A row for each move, with its length for each weight.
        self._moves: list[torch.Tensor] = []
        #: For each of those, the step that it came after, or None if it was an optimizer's.
        self._steps: list[int | None] = []
        self._earlier = np.zeros((0, 0))

    def note(self, weights: Mapping[int, torch.Tensor], step: int | None) -> None:
        """Later calls may add to the end of the weights."""
        samples = {index: _sample(weight) for index, weight in weights.items() if weight.numel()}
        if not samples:
            return
        self._indices, device = list(samples), next(iter(samples.values())).device
        now = torch.stack([sample.to(device) for sample in samples.values()]).float()
        now.nan_to_num_(_FAR).clamp_(-_FAR, _FAR)
        if (last := self._last) is not None:
            self._moves.append(torch.linalg.vector_norm(now[: len(last)] - last, dim=1))
            self._steps.append(step)
        self._last = now

    def have_moved(self) -> bool:
        return bool(self._lengths().any())

    def find(self) -> dict[int, list[int]]:
        """For each weight that has jumped in this round, the steps after which it did."""
        moves, found = self._lengths(), {}
        known = np.concatenate([self._widened(self._earlier), moves])
        edits = {row: step for row, step in enumerate(self._steps) if step is not None}
        for at in np.flatnonzero(moves[list(edits)].any(0)):
            others = np.sort(known[known[:, at] > 0, at])[:-1]
            # A loop that updates by hand may begin with a rate of zero.
            if others.size or len(known) > _JUMP:
                usual = others[(len(others) - 1) * 3 // 4] if others.size else 0
                if steps := [step for row, step in edits.items() if moves[row, at] > _JUMP * usual]:
                    found[self._indices[at]] = steps
        return found

    def begin_round(self, weights: Mapping[int, torch.Tensor]) -> None:
        known = np.concatenate([self._widened(self._earlier), self._lengths()])
        self._earlier = known[-_EARLIER_MOVES:]
        self._last, self._moves, self._steps = None, [], []
        self.note(weights, None)

    def _lengths(self) -> np.ndarray:
        if not self._moves:
            return np.zeros((0, len(self._indices)))
        rows = torch.nn.utils.rnn.pad_sequence(self._moves, batch_first=True)
        return self._widened(rows.cpu().numpy())

    def _widened(self, rows: np.ndarray) -> np.ndarray:
        return np.pad(rows, [(0, 0), (0, len(self._indices) - rows.shape[1])])


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """A view of values that are spread over its memory, whatever its layout."""
    return weight.as_strided([_VALUES], [(weight.numel() - 1) // _VALUES])
