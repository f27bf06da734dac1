"""Sends gradients that the loop may still change, and takes them back if it has.

A tensor's version count misses writes through `.data`, NumPy views and a GradScaler. So the encoder
takes each piece's checksum as it reads it, and `verify` reads the gradients once more.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..work import TensorWork, staged


class Speculation:
    """`work` must be revocable. It needs every gradient once more, when all are final."""

    def __init__(self, work: TensorWork) -> None:
        self.work, self._attempt, self._kernels = work, work.attempt, work.exchange.kernels
        pieces = self._attempt.pipeline.piece_count
        both = self._kernels.zeros(2 * pieces, "int64")
        self._sent, self._final = both[:pieces], both[pieces:]
        self._early: list[int] = []

    def add(self, indices: Sequence[int], gradients: Sequence[torch.Tensor]) -> None:
        # Aliases keep the memory alive, whatever becomes of the tensors.
        aliases = staged(list(map(torch.Tensor.detach, gradients)), self._kernels)
        self._attempt.add(indices, aliases, checksums=self._sent)
        self._early = self._attempt.encoded[::-1]  # The last may still be in a cache.

    def verify(self) -> None:
        """Call it between the final gradients and the wait."""
        if self._early and not self._attempt.withdrawn:
            self._attempt.checksum(self._early, self._final)
            self._attempt.withdraw((self._sent != self._final).any())
