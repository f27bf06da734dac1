"""What both PyTorch front ends do with parameters: name them, and take them through a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from ..exchange import Engine, Outcome, Runtime, Step
from ..kernels.torch import TorchKernels
from ..policies import noise, rules
from ..state import TensorSpec, check_dtype
from ..transport.group import Group
from ..transport.torch_buffers import HOST
from . import back_ends
from .loops import optimizers
from .loops.adam import is_plain_adam, remove_noise
from .loops.loop import Watch
from .staging import staged

_ACCUMULATED = (
    "a second exchange of gradients that already hold a mean. Accumulate under DDP's no_sync(), or "
    "with Horovod's backward_passes_per_step"
)


def describe(runtime: Runtime, name: str, alias: str, parameter: torch.Tensor) -> TensorSpec:
    """`name` is the user's own, and `alias` the one that wrappers have made of it."""
    shape, dtype = tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")
    spec = runtime.names.find(parameter) or runtime.names.add(parameter, name, shape, dtype, alias)
    if shape != spec.shape:
        raise ValueError(f"{name} changed its shape from {spec.shape}; make a new compressor")
    return dataclasses.replace(spec, dtype=check_dtype(name, dtype))


class GradientExchange:
    """An engine that takes torch gradients of any dtype, layout and device, and fills them in.

    A step is `begin`, `submit` and `finish`. `watch` then finds out whether its means are applied.
    """

    def __init__(
        self,
        runtime: Runtime,
        parameters: Sequence[torch.Tensor],
        specs: Sequence[TensorSpec],
        group: Group,
        optimizer: torch.optim.Optimizer | None,
        summed: bool = False,
        kernels: TorchKernels | None = None,
    ) -> None:
        kernels = kernels or back_ends.choose(runtime, {p.device for p in parameters})
        self.engine = Engine(runtime, specs, group, kernels, summed)
        self._device = kernels.device if kernels else HOST
        if self._device != HOST and group.detour and group.size > 1:
            runtime.ledger.note_detour(group.detour)
        self.parameters = parameters
        self.watch = Watch(parameters, optimizer is not None, linear=not summed)
        self._runtime, self._optimizer = runtime, optimizer
        self._numbers = optimizers.group_numbers(optimizer, parameters) if optimizer else []
        self._open: _StepTensors | None = None
        #: How many finite means the gradients are the sum of, and the optimizers that took them.
        self._summed = 0
        self._stepped: set[int] = set()

    @property
    def step(self) -> Step | None:
        """The step that takes gradients now."""
        return None if self._open is None or self._open.step.ended else self._open.step

    def begin(self, speculative: bool = False) -> Step:
        if self._optimizer is not None:
            optimizers.check(self._runtime, self._optimizer)
        self._open, settings = None, self._settings()
        self._summed *= self.watch.accumulates()
        basis = _digest(self.watch.earlier_means.values())
        step = self.engine.begin(*settings, speculative=speculative, basis=basis)
        self._open = _StepTensors(
            step, settings, self.watch.take_earlier_means(), [None] * len(self.parameters)
        )
        return step

    def settings_changed(self) -> bool:
        """Whether the loss scale or a learning rate has moved since `begin`."""
        return self._open is not None and self._open.settings != self._settings()

    def freeze(self, indices: Sequence[int]) -> None:
        """These weights take no part in the step. Call it before they are submitted."""
        assert self._open is not None
        self._open.frozen = indices
        self._open.step.freeze(indices)

    def submit(
        self, indices: Sequence[int], gradients: Sequence[torch.Tensor], early: bool = False
    ) -> None:
        current = self._open
        assert current is not None
        if early:  # Aliases keep the memory alive, whatever becomes of the tensors.
            aliases = list(map(torch.Tensor.detach, gradients))
            current.step.submit(indices, staged(aliases, self._device), early=True)
            return
        for index, gradient in zip(indices, gradients):
            current.gradients[index] = gradient
        lent = gradients
        if earlier := current.earlier_means:  # Only what was added to them is new.
            lent = [g - earlier[i] if i in earlier else g for i, g in zip(indices, gradients)]
        lent = staged(lent, self._device)
        if lent is not gradients:
            current.copies += [
                (i, copy) for i, g, copy in zip(indices, gradients, lent) if copy is not g
            ]
        current.step.submit(indices, lent)

    def finish(
        self, bypassed: Callable[[], bool], facts: Mapping[str, object], applied_next: bool = False
    ) -> Outcome:
        """Wait for the means. With `applied_next`, the caller tells `watch` their fate."""
        current, self._open = self._open, None
        assert current is not None
        self._add_decay(current)
        outcome = current.step.finish(bypassed, facts)
        if outcome in (Outcome.REDO, Outcome.RECOUNTED, Outcome.RENEW):
            self.watch.earlier_means = current.earlier_means
            return outcome
        accumulated = current.earlier_means or outcome is Outcome.UNEVEN
        if accumulated and rules.moves_every_weight(self._runtime.options):
            current.step.abort()
            raise ValueError(
                f"the compressor's momentum and weight_decay would count twice in {_ACCUMULATED}."
            )
        if outcome is Outcome.UNEVEN:  # The next step sends the whole gradients.
            return outcome
        for index, copy in current.copies:
            gradient = current.gradients[index].detach().copy_(copy)  # type: ignore[union-attr]
            if index in current.earlier_means:
                gradient += current.earlier_means[index]
        self.watch.start(current.step, None if applied_next else current.gradients)
        self._summed, self._stepped = (self._summed + 1) * (outcome is Outcome.FINITE), set()
        return outcome

    @torch.compiler.disable
    def applied_by(self, optimizer: torch.optim.Optimizer) -> None:
        """Call it right after each of an optimizer's steps."""
        self.watch.applied()
        options = self._runtime.options
        if not self._summed or id(optimizer) in self._stepped:
            return
        self._stepped.add(id(optimizer))
        rule = options.adam_correction
        if rule and not rules.moves_every_weight(options) and is_plain_adam(optimizer):
            coded, swell = self.engine.noise(self._summed)
            if remove_noise(optimizer, map(self._trained, coded), swell, rule, self.engine.kernels):
                self._runtime.ledger.notes["rate"] = noise.corrected_note(swell)

    def _trained(self, index: int) -> torch.Tensor:
        """The weight as an optimizer has it."""
        return self.parameters[index]

    def _settings(self) -> tuple[float, list[float] | None]:
        options, rates = self._runtime.options, None
        if options.ef == "corrected" and self._optimizer is not None:
            rates = optimizers.setting(self._optimizer, self._numbers, "lr", 0)
        return options.current_scale(), rates

    def _add_decay(self, current: _StepTensors) -> None:
        if not (default := self._runtime.options.weight_decay):
            return
        rates = [default] * len(self.parameters)
        if self._optimizer is not None:
            rates = optimizers.setting(
                self._optimizer, self._numbers, optimizers.DECAY_KEY, default
            )
        frozen = set(current.frozen)
        indices = [index for index, rate in enumerate(rates) if rate and index not in frozen]
        weights = list(map(torch.Tensor.detach, [self.parameters[index] for index in indices]))
        current.step.decay(
            indices, staged(weights, self._device), [rates[index] for index in indices]
        )


def _digest(tensors: Iterable[torch.Tensor]) -> int:
    """Sums of bits do not depend on the order of the tensors or on the number of threads."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    return int(sum(t.view(integers[t.element_size()]).sum().cpu() for t in tensors))


@dataclasses.dataclass
class _StepTensors:
    """The tensors that one step has been given."""

    step: Step
    settings: tuple[float, list[float] | None]
    earlier_means: dict[int, torch.Tensor]
    gradients: list[torch.Tensor | None]
    #: The stand-ins of the gradients that are not coded in place, by index.
    copies: list[tuple[int, torch.Tensor]] = dataclasses.field(default_factory=list)
    frozen: Sequence[int] = ()
