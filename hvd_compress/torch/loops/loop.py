"""Takes one model's gradients through the steps of a training loop, in any PyTorch front end."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch.optim import Optimizer

from ...compressors import Compressor
from ...exchange import Exchange, Outcome, Runtime, StepContext
from ...kernels import Kernels
from ...policies import noise, rules
from ...state import TensorSpec, check_dtype
from ...transport.group import Group
from ..work import TensorWork, dtype_name, local
from .adam import is_plain_adam, remove_noise
from .optimizers import DECAY_KEY, Optimizers, listen, trains_any
from .updates import UpdateTracker


def describe(runtime: Runtime, name: str, alias: str, parameter: torch.Tensor) -> TensorSpec:
    """`name` is the user's own, and `alias` the one that wrappers have made of it."""
    shape, dtype = tuple(parameter.shape), dtype_name(parameter.dtype)
    spec = runtime.names.find(parameter) or runtime.names.add(parameter, name, shape, dtype, alias)
    if shape != spec.shape:
        raise ValueError(f"{name} changed its shape from {spec.shape}; make a new compressor")
    return dataclasses.replace(spec, dtype=check_dtype(name, dtype))


class Loop:
    """After `connect`, a step is `start`, the handle's `add`, `wait` and `deliver`.

    An optimizer's step then commits it. If none comes, `updates` finds out what became of it.
    `in_place` says that the tensors which are exchanged are the weights' own `.grad`.
    """

    def __init__(
        self,
        compression: Compressor,
        optimizers: Iterable[Optimizer],
        warn: bool,
        in_place: bool = True,
    ) -> None:
        self.compression, self._runtime = compression, compression._runtime
        self._warn, self._in_place = warn, in_place
        self.optimizers = Optimizers(self._runtime)
        for optimizer in optimizers:
            self.optimizers.add(optimizer, warn)
        if not self.optimizers.any_seen:
            rules.require_rate(self._runtime.options, "this call", "pass it optimizer=")
        self.exchange: Exchange | None = None
        #: How many finite means the gradients are the sum of, and the optimizers that took them.
        self._means_summed = 0
        self._corrected: set[int] = set()
        self._follow([], linear=False)
        listen(self)

    def connect(
        self,
        parameters: list[torch.Tensor],
        specs: Sequence[TensorSpec],
        group: Group,
        kernels: Kernels | None,
        summed: bool = False,
    ) -> Exchange:
        """On all ranks. The weights are those that optimizers have, in the order of `specs`."""
        self.compression._conclude_loops()
        self.exchange = None  # Free its buffers first.
        self.exchange = Exchange(self._runtime, specs, group, kernels, summed)
        self._follow(parameters, linear=not summed)
        return self.exchange

    def context(self, frozen: Sequence[int], revocable: bool = False) -> StepContext:
        options, rates = self._runtime.options, None
        if options.ef == "corrected":
            rates = self.optimizers.setting(self.parameters, "lr", 0)
        return StepContext(options.current_scale(), rates, frozen, revocable)

    def start(self, context: StepContext) -> TensorWork:
        assert self.exchange is not None
        adds, accumulated = self.updates.hand_over()
        self._means_summed *= adds
        return TensorWork(self.exchange, context, accumulated)

    def wait(self, work: TensorWork, flags: int = 0) -> Outcome:
        decays = {}
        if default := self._runtime.options.weight_decay:
            rates = self.optimizers.setting(self.parameters, DECAY_KEY, default)
            decays = {i: (local(self.parameters[i]), rate) for i, rate in enumerate(rates) if rate}
        return work.wait(flags, decays)

    def deliver(self, work: TensorWork, finite: bool, applied_next: bool = False) -> None:
        """The loop has the means now. `finite` is about the gradients outside the exchange."""
        if not finite:
            work.attempt.reject()
        means = None if applied_next else work.tensors()
        self.updates.track(work.attempt, means, self.optimizers.any_seen)
        self._means_summed = (self._means_summed + 1) * (work.attempt.outcome is Outcome.FINITE)
        self._corrected.clear()

    def before_step(self, optimizer: Optimizer) -> None:
        if self.updates.pending and self._trains(optimizer):
            self.optimizers.add(optimizer, self._warn)

    def after_step(self, optimizer: Optimizer) -> None:
        """A step on other gradients, such as this rank's own, is no concern of this loop."""
        if not (self.updates.fresh and self._trains(optimizer)):
            return
        self.updates.commit()
        self.optimizers.add(optimizer, self._warn, stepped=True)
        # A subclass's step may announce itself once more through its base class.
        if self.exchange and self._means_summed and id(optimizer) not in self._corrected:
            self._corrected.add(id(optimizer))
            self._correct(self.exchange, optimizer)

    def _trains(self, optimizer: Optimizer) -> bool:
        return optimizer in self.optimizers or trains_any(optimizer, self.parameters)

    def _follow(self, parameters: list[torch.Tensor], linear: bool) -> None:
        self.parameters = parameters
        undecided = self.compression._undecided
        self.updates = UpdateTracker(parameters, undecided, self._in_place, linear)
        self._means_summed = 0

    def _correct(self, exchange: Exchange, optimizer: Optimizer) -> None:
        options = self._runtime.options
        wanted = options.adam_correction and not rules.moves_every_weight(options)
        if wanted and is_plain_adam(optimizer):
            coded, inflation = exchange.noise(self._means_summed)
            weights = map(self.parameters.__getitem__, coded)
            if remove_noise(optimizer, weights, inflation, exchange.kernels):
                self._runtime.ledger.notes["rate"] = noise.corrected_note(inflation)
