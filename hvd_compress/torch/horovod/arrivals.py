"""The hooks that note each gradient of a backward pass under Horovod."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

import torch


class Arrivals:
    """Python runs several times slower in the caches that a layer leaves, so a hook only counts.

    It calls `notify` once `threshold` values have come, or when a weight has had too many passes.
    The weights do not keep the owner of `notify` alive, so a dropped optimizer frees its buffers.
    """

    def __init__(self, notify: Callable[[int], None]) -> None:
        self._notify = weakref.WeakMethod(notify)
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self.passes: list[int] = []
        self.most_passes = 1
        self.reset()

    def reset(self) -> None:
        self.passes = [0] * len(self.passes)
        self._numbers: list[int] = []
        self._values, self.threshold = 0, 0.0

    def add(self, parameter: torch.Tensor) -> None:
        """The weights are numbered in the order that they are added."""
        number, size = len(self.passes), parameter.numel()
        self.passes.append(0)

        def hook(parameter: torch.Tensor) -> None:
            self.passes[number] += 1
            self._numbers += [number]
            self._values += size
            due = self._values >= self.threshold or self.passes[number] > self.most_passes
            if due and (notify := self._notify()):
                notify(number)

        self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def take_final(self) -> list[int]:
        """The weights that have had their last pass since the last call."""
        numbers, self._numbers, self._values = self._numbers, [], 0
        return [n for n in dict.fromkeys(numbers) if self.passes[n] == self.most_passes]

    def mute(self) -> None:
        """Until `reset`, notify only of too many passes."""
        self.threshold = math.inf

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
