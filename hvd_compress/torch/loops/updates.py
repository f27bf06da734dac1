"""Finds out what a loop has done with means that no optimizer's step has taken.

It may have applied them by hand, dropped them, or kept them to add more gradients. The weights tell
the first, and the gradients the second.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch

from ...exchange import Work
from ..work import local

# An update moves nearly all weights, so a few values of a few tensors show it.
_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 256


class UpdateTracker:
    """Commits or aborts each step. Until then its `conclude` is in the compressor's `undecided`.

    `linear` says that the mean of equal tensors is that tensor.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        undecided: dict[Callable[[], None], None],
        in_place: bool,
        linear: bool,
    ) -> None:
        self._parameters, self._undecided = parameters, undecided
        self._in_place, self._linear = in_place, linear
        #: Without an optimizer, a loop that has never moved its weights may want no update at all.
        self._has_optimizer = self._has_moved = False
        #: The step whose means the gradients were last given, and how the weights were then.
        self._work: Work | None = None
        self._sample: _Sample | None = None
        #: Whether no backward pass has reached the weights since then.
        self.fresh = False
        #: Whether the loop is adding to those means, and copies of them by index if they are lost.
        self._adds = self._hooked = False
        self.accumulated: dict[int, torch.Tensor] = {}
        self._lock = threading.Lock()  # Each device's backward pass has a thread.

    @property
    def pending(self) -> bool:
        """Whether no optimizer has taken the last means."""
        return self._work is not None

    def track(
        self, work: Work, means: Mapping[int, torch.Tensor] | None, has_optimizer: bool
    ) -> None:
        """Without `means`, the caller itself calls `commit` or `abort` next."""
        self._work, self._sample, self._has_optimizer = work, None, has_optimizer
        self._undecided[self.conclude], self.fresh = None, True
        if means is not None:
            self._sample = _Sample(self._parameters, means)
            self._add_hooks()

    def commit(self, tentative: bool = False) -> None:
        if work := self._release():
            work.commit(tentative)

    def abort(self) -> None:
        if work := self._release():
            work.abort()

    def conclude(self) -> None:
        """End the step now. Its means count unless the loop has dropped them."""
        self._undecided.pop(self.conclude, None)
        if self._work is None or self._work.ended:
            return
        moved, expects_update = self.weights_moved(), self._has_optimizer or self._has_moved
        missing = expects_update and not (moved or self.holds_means())
        if missing and self._sample and self._sample.has_means():
            self._work.abort()
        else:
            self._work.commit(tentative=not moved)

    def before_addition(self) -> None:
        """End the last step, since the gradients are about to get more or be exchanged again."""
        with self._lock:
            self.fresh = False
            if self._work is None:
                return
            adds = self.keeps_means() and self._linear
            self.conclude()
            self._release()
            self._adds = adds
            for index, p in enumerate(self._parameters) if adds and self._in_place else ():
                if p.grad is not None:
                    self.accumulated[index] = p.grad.detach().to_dense().clone()

    def hand_over(self) -> tuple[bool, dict[int, torch.Tensor]]:
        """For the next step: whether it adds to the last one's means, and the copies of those."""
        self.conclude()
        found = self._adds, self.accumulated
        self._release()
        return found

    def holds_means(self) -> bool:
        """Whether the gradients may still be the means, clipped or not."""
        if self._work is None:
            return False
        gradients = (p.grad for p in sorted(self._parameters, key=torch.Tensor.numel))
        # If all gradients went around the exchange, it has none to look at.
        return not (self._parameters and all(map(is_blank, gradients)))

    def keeps_means(self) -> bool:
        """Whether the means are still there, and have not been applied."""
        return self._work is not None and not self.weights_moved() and self.holds_means()

    def weights_moved(self) -> bool:
        sample = self._sample
        # A step at a learning rate of zero changes no value, but is counted as a write.
        written = sample and not self._has_optimizer and sample.was_written()
        moved = sample is None or written or sample.moved()
        self._has_moved |= moved
        return moved

    def _release(self) -> Work | None:
        self._undecided.pop(self.conclude, None)
        work, self._work, self._adds, self.accumulated = self._work, None, False, {}
        return work

    def _add_hooks(self) -> None:
        """These run before a gradient is added to, so the first sees all as they were left."""
        if self._hooked or not self._in_place:
            return
        self._hooked, reference = True, weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def hook(gradient: torch.Tensor) -> None:
            if (tracker := reference()) and tracker.fresh and _accumulates():
                tracker.before_addition()

        for parameter in self._parameters:
            trainable = parameter.requires_grad
            handle = parameter.requires_grad_().register_hook(hook)  # It may be thawed later.
            parameter.requires_grad_(trainable)
            weakref.finalize(self, handle.remove)


class _Sample:
    """Some values of the weights and of their means, taken without waiting for a device."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], means: Mapping[int, torch.Tensor]
    ) -> None:
        trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        chosen = trainable[:: len(trainable) // _SAMPLED_TENSORS + 1]
        self._parameters = [parameters[index] for index in chosen]
        self._all, self._versions = parameters, [parameter._version for parameter in parameters]
        self._weights = list(map(_values_of, self._parameters))
        self._means = [_values_of(means[index]) for index in chosen]

    def was_written(self) -> bool:
        return self._versions != [parameter._version for parameter in self._all]

    def moved(self) -> bool:
        pairs = zip(map(_values_of, self._parameters), self._weights)
        return not all(now.equal(before.to(now)) for now, before in pairs)

    def has_means(self) -> bool:
        return any(bool(mean.any()) for mean in self._means)


def _accumulates() -> bool:
    """A weight's hooks also run in `autograd.grad`, which leaves its gradient alone."""
    node = torch._C._current_autograd_node()
    try:
        return node is None or bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # This is its answer for a weight in `autograd.grad`.
        return False


def is_blank(gradient: torch.Tensor | None) -> bool:
    """A few values answer for most gradients, which spares `any` its copy of the whole."""
    return gradient is None or not (_values_of(gradient).any() or local(gradient).any())


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor._values() if tensor.is_sparse else local(tensor)
    return values.take(_positions(values.numel(), values.device))


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    """Spread evenly, but in no rhythm with a matrix's rows."""
    count = min(size, _SAMPLED_VALUES)
    with torch.inference_mode(False):
        steps = torch.arange(count, device=device)
        return steps * (size // max(count, 1)) + steps * 7 % max(size // max(count, 1), 1)
