"""Finds weights that were loaded or reset between two meetings.

Coding noise is in proportion to the change, so a jump to other values must not be coded.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

# A jump is a move that no optimizer has made, and that is this many times as long as any other of
# this round or of so many before it.
_JUMP, _EARLIER_MOVES = 4, 64
_VALUES = 32


class Jumps:
    """It follows a few values of each weight, and waits for a device only when it is asked."""

    def __init__(self) -> None:
        self._indices: list[int] = []
        self._last: torch.Tensor | None = None
        #: A row for each move, with its length for each weight.
        self._moves: list[torch.Tensor] = []
        #: For each of those, whether it was an optimizer's.
        self._by_optimizer: list[bool] = []
        self._earlier = np.zeros((0, 0))

    def note(self, weights: Mapping[int, torch.Tensor], by_optimizer: bool = False) -> None:
        """Later calls may add to the end of the weights."""
        samples = {index: _sample(weight) for index, weight in weights.items() if weight.numel()}
        if not samples:
            return
        self._indices, device = list(samples), next(iter(samples.values())).device
        now = torch.stack([sample.to(device) for sample in samples.values()]).float()
        if (last := self._last) is not None:
            self._moves.append(torch.linalg.vector_norm(now[: len(last)] - last, dim=1))
            self._by_optimizer.append(by_optimizer)
        self._last = now

    def have_moved(self) -> bool:
        return bool(self._lengths().any())

    def find(self) -> dict[int, int]:
        """For each weight that has jumped in this round, the step in which it did."""
        moves, steps = self._lengths(), np.cumsum(np.logical_not(self._by_optimizer))
        jumped = np.flatnonzero(self._jumps(moves))
        return {self._indices[at]: int(steps[moves[:, at].argmax()]) for at in jumped}

    def begin_round(self, weights: Mapping[int, torch.Tensor]) -> None:
        moves = self._lengths()
        moves[(moves == moves.max(0, initial=0)) & self._jumps(moves)] = 0
        self._earlier = np.concatenate([self._widened(self._earlier), moves])[-_EARLIER_MOVES:]
        self._last, self._moves, self._by_optimizer = None, [], []
        self.note(weights)

    def _jumps(self, moves: np.ndarray) -> np.ndarray:
        known = np.concatenate([self._widened(self._earlier), moves])
        if len(known) < 2:
            return np.zeros(len(self._indices), bool)
        second, longest = np.sort(known, 0)[-2:]
        # A loop that updates by hand may begin with a rate of zero.
        judged = (second > 0) | (len(known) > _JUMP)
        others = np.logical_not(self._by_optimizer)
        return judged & (_JUMP * second < longest) & (moves[others] == longest).any(0)

    def _lengths(self) -> np.ndarray:
        if not self._moves:
            return np.zeros((0, len(self._indices)))
        rows = torch.nn.utils.rnn.pad_sequence(self._moves, batch_first=True)
        return self._widened(rows.nan_to_num(posinf=0).cpu().numpy())

    def _widened(self, rows: np.ndarray) -> np.ndarray:
        return np.pad(rows, [(0, 0), (0, len(self._indices) - rows.shape[1])])


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """A view of values that are spread over its memory, whatever its layout."""
    return weight.as_strided([_VALUES], [(weight.numel() - 1) // _VALUES])
