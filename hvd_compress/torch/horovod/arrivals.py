"""The hooks that note each gradient of a backward pass under Horovod."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch


class Arrivals:
    """Python runs several times slower in the caches that a layer leaves, so a hook only counts.

    It calls `notify` for each gradient until it is told what to await, and always when a weight has
    had too many passes. The weights do not keep the owner of `notify` alive, so a dropped optimizer
    frees its buffers.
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
        self._buckets_of: Sequence[Sequence[int]] | None = None
        self._missing: list[int] = []

    def add(self, parameter: torch.Tensor) -> None:
        """The weights are numbered in the order that they are added."""
        number = len(self.passes)
        self.passes.append(0)

        def hook(parameter: torch.Tensor) -> None:
            passes = self.passes[number] = self.passes[number] + 1
            self._numbers += [number]
            due = self._buckets_of is None or passes > self.most_passes
            if self._buckets_of and passes == self.most_passes:
                for bucket in self._buckets_of[number]:
                    self._missing[bucket] -= 1
                    due = due or not self._missing[bucket]
            if due and (notify := self._notify()):
                notify(number)

        self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def take_final(self) -> list[int]:
        """The weights that have had their last pass since the last call."""
        numbers, self._numbers = self._numbers, []
        return [n for n in dict.fromkeys(numbers) if self.passes[n] == self.most_passes]

    def await_buckets(self, buckets_of: Sequence[Sequence[int]], missing: Sequence[int]) -> None:
        """Notify when a bucket's `missing` weights have all had their last pass."""
        self._missing, self._buckets_of = list(missing), buckets_of

    def await_any(self) -> None:
        """Notify when any weight has had its last pass."""
        self.await_buckets([[0]] * len(self.passes), [1])

    def mute(self) -> None:
        """Until `reset`, notify only of too many passes."""
        self._buckets_of = ()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
