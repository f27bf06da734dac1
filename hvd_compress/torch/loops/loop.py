"""Finds out what a training loop does with the means of a step.

Between an exchange and the next backward pass, a loop may apply the means, drop them, or keep them
to add more gradients. Only `optimizer.step()` announces itself. For the rest, the weights tell
whether the means were applied by hand, and the gradients whether they were dropped.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence

import torch

from ...exchange import Step

# An update moves nearly all weights, so a few values of a few tensors show it.
_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 256


class Watch:
    """Commits or aborts each step. `linear` says that the mean of equal tensors is that tensor."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], has_optimizer: bool, linear: bool
    ) -> None:
        self._parameters, self._has_optimizer, self._linear = parameters, has_optimizer, linear
        self._by_size = sorted(parameters, key=torch.Tensor.numel)
        #: Without an optimizer, a loop that has never moved its weights may want no update at all.
        self._expects_updates = has_optimizer
        #: The step whose means the gradients were last given, until their fate is known.
        self._step: Step | None = None
        self._sample: _Sample | None = None
        #: Copies of the means that a backward pass has added to, by the parameter's index.
        self.earlier_means: dict[int, torch.Tensor] = {}
        self._hooked = False
        self._lock = threading.Lock()  # Each device's backward pass has a thread.

    def start(self, step: Step, means: Sequence[torch.Tensor | None] | None) -> None:
        """Without `means`, the caller itself calls `applied` or `dropped` next."""
        self._step, self._sample = step, None
        if means is not None:
            self._sample = _Sample(self._parameters, means)
            if not step.ended:
                step.judge = functools.partial(self._counts, step)
            self._add_hooks()

    def applied(self, here: bool = True) -> None:
        """Unless `here`, this rank takes it on trust that the others apply the means."""
        step, self._step, self.earlier_means = self._step, None, {}
        if step is not None:
            step.moved_weights = here
            step.commit()

    def dropped(self) -> None:
        step, self._step, self.earlier_means = self._step, None, {}
        if step is not None:
            step.abort()

    def accumulates(self) -> bool:
        """Before a step: whether its means will be added to the last one's."""
        return bool(self.earlier_means)

    def take_earlier_means(self) -> dict[int, torch.Tensor]:
        """For the next step, once that has begun and so ended the last one."""
        means, self.earlier_means, self._step = self.earlier_means, {}, None
        return means

    def holds_means(self) -> bool:
        """Whether the gradients may still be the means, clipped or not."""
        gradients = (parameter.grad for parameter in self._by_size)
        # If all gradients went around the engine, it has none to look at.
        return self._step is not None and not (self._parameters and all(map(is_blank, gradients)))

    def weights_moved(self) -> bool:
        sample = self._sample
        # A step at a learning rate of zero changes no value, but is counted as a write.
        if sample is None or (not self._has_optimizer and sample.was_written()) or sample.moved():
            self._expects_updates = True
            return True
        return False

    def _counts(self, step: Step) -> bool:
        step.moved_weights = self.weights_moved()
        return step.moved_weights or self.holds_means() or not self._shows_a_drop()

    def _shows_a_drop(self) -> bool:
        """Whether weights that have not moved mean anything."""
        return self._expects_updates and self._sample is not None and self._sample.should_move()

    def note_addition(self) -> None:
        """End the last step, since the gradients are about to get more or be exchanged again."""
        with self._lock:
            if (step := self._step) is None:
                return
            if not self.weights_moved() and self.holds_means() and self._linear:
                self.earlier_means = {
                    index: p.grad.detach().to_dense().clone()
                    for index, p in enumerate(self._parameters)
                    if p.grad is not None
                }
            step.settle()
            self._step = None

    def _add_hooks(self) -> None:
        """These run before a gradient is added to, so the first sees all as they were left."""
        if self._hooked:
            return
        self._hooked, reference = True, weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def hook(gradient: torch.Tensor) -> None:
            if (watch := reference()) is not None and watch._step is not None and _accumulates():
                watch.note_addition()

        for parameter in self._parameters:
            trainable = parameter.requires_grad
            handle = parameter.requires_grad_().register_hook(hook)  # It may be thawed later.
            parameter.requires_grad_(trainable)
            weakref.finalize(self, handle.remove)


class _Sample:
    """Some values of the weights and of their means, taken without waiting for a device."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], means: Sequence[torch.Tensor | None]
    ) -> None:
        trainable = [pair for pair in zip(parameters, means) if pair[0].requires_grad]
        chosen = trainable[:: len(trainable) // _SAMPLED_TENSORS + 1]
        self._parameters = [parameter for parameter, _ in chosen]
        self._all, self._versions = parameters, [parameter._version for parameter in parameters]
        self._weights = list(map(_values_of, self._parameters))
        self._means = [_values_of(mean) for _, mean in chosen if mean is not None]

    def was_written(self) -> bool:
        return self._versions != [parameter._version for parameter in self._all]

    def moved(self) -> bool:
        pairs = zip(map(_values_of, self._parameters), self._weights)
        return not all(now.equal(before.to(now)) for now, before in pairs)

    def should_move(self) -> bool:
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
    if gradient is None:
        return True
    return not ((not gradient.is_sparse and _values_of(gradient).any()) or gradient.any())


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().take(_positions(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    """Spread evenly, but in no rhythm with a matrix's rows."""
    count = min(size, _SAMPLED_VALUES)
    with torch.inference_mode(False):
        steps = torch.arange(count, device=device)
        return steps * (size // max(count, 1)) + steps * 7 % max(size // max(count, 1), 1)
