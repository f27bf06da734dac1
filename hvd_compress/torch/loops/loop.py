"""Takes one model's gradients through the steps of a training loop, in any PyTorch front end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from ...compressors import Compressor
from ...exchange import Exchange, Outcome, Runtime, StepContext
from ...kernels import Kernels
from ...kernels.torch import is_capturing, refuse_capture
from ...policies import clipping, noise, rules
from ...state import TensorSpec, check_dtype
from ...transport.group import Group
from ..work import TensorWork, dtype_name, local
from . import gains, norms, scalers
from .optimizers import (
    DECAY_KEY,
    Optimizers,
    broadcasting_ranks,
    broadcasts_in_tree,
    listen,
    weights_of,
)
from .restores import Restores
from .samples import mark_of
from .unused import Unused
from .updates import UpdateTracker

# A flag in the vote, above those of the front ends.
_HAS_OWN_CLIP = 1 << 8


def describe(runtime: Runtime, name: str, alias: str, parameter: torch.Tensor) -> TensorSpec:
    """`name` is the user's own, and `alias` the one that wrappers have made of it."""
    # A weight whose `grad_dtype` is None takes gradients of any dtype.
    of_gradient = getattr(parameter, "grad_dtype", parameter.dtype) or torch.float32
    shape, dtype = tuple(parameter.shape), dtype_name(of_gradient)
    spec = runtime.names.find(parameter) or runtime.names.add(parameter, name, shape, dtype, alias)
    if shape != spec.shape:
        raise ValueError(f"{name} changed its shape from {spec.shape}; make a new compressor")
    return dataclasses.replace(spec, dtype=check_dtype(name, dtype))


def _with_habits(work: TensorWork, flags: int) -> int:
    return flags | _HAS_OWN_CLIP * clipping.has_own_clip(work.attempt.habits)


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
        self._runtime.mark_of = mark_of
        self.optimizers = Optimizers(self._runtime)
        for optimizer in optimizers:
            self.optimizers.add(optimizer, warn)
        if not (self.optimizers.any_seen or self._runtime.gets_optimizers):
            rules.require_rate(self._runtime.options, "this call", "pass it optimizer=")
        self.exchange: Exchange | None = None
        #: How many finite means the gradients are the sum of.
        self._means_summed = 0
        #: The scaler of the last backward pass.
        self.scaler: Any = None
        self._indices: dict[int, int] = {}
        self._noise: norms.Noise | None = None
        #: What the norm of the exact means that the gradients are the sum of cannot exceed.
        self._bound = 0.0
        self._restores = Restores(self._runtime.store)
        self._follow([], linear=False)
        listen(self)
        scalers.install()
        norms.install()
        if warn:
            self._runtime.expect_compression()

    def connect(
        self,
        parameters: list[torch.Tensor],
        specs: Sequence[TensorSpec],
        group: Group,
        kernels: Kernels | None,
        summed: bool = False,
    ) -> None:
        """On all ranks. The weights are those that optimizers have, in the order of `specs`."""
        self.compression._undecided.conclude()
        self.exchange = None  # Free its buffers first.
        self.exchange = Exchange(self._runtime, specs, group, kernels, summed)
        self._follow(parameters, linear=not summed)

    def restart(self) -> None:
        """The compressor's state of these weights is gone."""
        self.exchange = None

    def note_backward(self) -> None:
        """Call it within each backward pass, unless `context` is called there."""
        refuse_capture()
        gains.abandon()
        if torch._C._current_graph_task_id() >= 0:
            self.scaler = scalers.running()

    def context(self, frozen: Sequence[int], revocable: bool = False) -> StepContext:
        options, rates = self._runtime.options, None
        if options.ef == "corrected":
            if not self.optimizers.any_seen:
                rules.require_rate(
                    options, "this model", "prepare its optimizer too, or use ef=True"
                )
            rates = self.optimizers.setting(self.parameters, "lr", 0)
        self.note_backward()
        found = options.loss_scale is None and self.scaler is not None
        scale = float(self.scaler.get_scale()) if found else options.current_scale()
        return StepContext(scale, rates, frozen, revocable)

    def start(self, context: StepContext) -> TensorWork:
        assert self.exchange is not None
        adds, accumulated = self.updates.hand_over()
        if not adds:
            self._means_summed = 0
        if not adds or (self._in_place and not accumulated):
            self._bound = 0
        self._noise = None
        if self._restores.found(self.exchange, self.parameters):
            self.updates.vanished.unlearn()
            self.exchange.drain()
            self.exchange.forget()
        return TensorWork(self.exchange, context, accumulated)

    def close(self, work: TensorWork, flags: int = 0) -> None:
        """After the last `add`, send the vote ahead of `wait`, which must get the same flags."""
        work.attempt.close(_with_habits(work, flags))

    def wait(
        self, work: TensorWork, flags: int = 0, unused: Callable[[], Unused] = Unused
    ) -> Outcome:
        """`unused` is called once the means are there, and says which weights will get none."""
        decays = {}
        if default := self._runtime.options.weight_decay:
            rates = self.optimizers.setting(self.parameters, DECAY_KEY, default)
            decays = {i: (local(self.parameters[i]), rate) for i, rate in enumerate(rates) if rate}
        outcome, (idle, occupied) = work.wait(_with_habits(work, flags), decays), unused()
        if outcome is Outcome.FINITE:
            work.attempt.undelivered = {*idle, *occupied}
            # What such a codec sends of an idle weight's residual need not be sent again.
            work.postpone(idle if work.exchange.sends_late else ())
        return outcome

    def deliver(
        self,
        work: TensorWork,
        finite: bool,
        applied_next: bool = False,
        means: Mapping[int, torch.Tensor] | None = None,
        norm: float | None = None,
    ) -> None:
        """The loop has the means now. `finite` is about the gradients outside the exchange.

        `means` and `norm` replace the work's own, where the loop sees more than its tensors.
        """
        attempt, exchange = work.attempt, work.exchange
        if not finite:
            attempt.reject()
        means = None if applied_next else means or work.tensors()
        with self._runtime.ledger.coding():
            self.updates.track(attempt, means, self.optimizers.any_seen)
        self._means_summed = (self._means_summed + 1) * (attempt.outcome is Outcome.FINITE)
        delivery = self.updates.delivery
        self._indices = dict(zip(map(id, self.parameters), range(len(self.parameters))))
        if self._means_summed and delivery and delivery.sample:
            ranks = exchange.group.size if exchange.summed else 1
            self._bound += (attempt.norm if norm is None else norm) * attempt.loss_scale * ranks
            inflation = exchange.norm_inflation(self._means_summed)
            bound, holds = self._bound if exchange.sends_late else 0, self.updates.awaits_step
            self._noise = norms.Noise(self.parameters, inflation, bound, delivery.sample, holds)

    def coding(self) -> AbstractContextManager[None]:
        return self._runtime.ledger.coding()

    def gains(self, optimizer: Optimizer) -> list[float]:
        """For each of its groups, by how much the coding noise would shrink the step."""
        exchange, groups = self.exchange, optimizer.param_groups
        if not (exchange and self._means_summed and self.updates.fresh):
            return [1.0] * len(groups)
        found = []
        for group, adapts in zip(groups, gains.adaptive_groups(optimizer)):
            weights = group["params"] if adapts else []
            indices = [self._indices[id(w)] for w in weights if id(w) in self._indices]
            # Those with sparse gradients are known, and go around the exchange.
            others = (w for w in weights if w.requires_grad and id(w) not in self._indices)
            exact = sum(w.numel() for w in others if self._runtime.names.find(w))
            if adapts and self.updates.has_masters(optimizer):
                indices = list(self._indices.values())
            found.append(exchange.step_gain(indices, self._means_summed, exact))
        if max(found, default=1) > 1:
            self._runtime.ledger.notes["rate"] = noise.CORRECTED_NOTE
        return found

    def before_step(self, optimizer: Optimizer) -> None:
        if (delivery := self.updates.delivery) is None or not self.updates.fresh or is_capturing():
            return
        indices = self._indices_of(optimizer)
        if indices or optimizer in self.optimizers:
            self.optimizers.add(optimizer, self._warn)
        if not indices:
            self.updates.offer_masters(optimizer)
        if (share := self.updates.offer(indices)) is None:
            return
        habits = delivery.work.habits
        if habits.sums and rules.moves_every_weight(self._runtime.options):
            habits.sums = ()
            raise ValueError(rules.ACCUMULATION_REFUSAL)
        if self._noise and delivery.even:
            agreed = all(flags & _HAS_OWN_CLIP for flags in delivery.work.flags)
            delivery.share = self._noise.widen_own_clip(habits, indices, share, agreed)

    def after_step(self, optimizer: Optimizer) -> None:
        """A step on other gradients, such as this rank's own, is no concern of this loop."""
        self._count_broadcast(optimizer)
        if not self.updates.fresh:
            return
        if not ((indices := self._indices_of(optimizer)) or optimizer in self.optimizers):
            return
        self.optimizers.add(optimizer, self._warn, stepped=True)
        # A CUDA graph's steps come when it is replayed, and only the weights show them.
        if not is_capturing():
            if indices:
                self._restores.note_update(self.parameters)
            others = (other for other in self.optimizers if other is not optimizer)
            self.updates.stepped(set().union(*map(self._indices_of, others)))

    def _count_broadcast(self, optimizer: Optimizer) -> None:
        """Frozen weights are sent too. Those that another model trains are that one's to count."""
        if (ranks := broadcasting_ranks(optimizer)) > 1 and self._indices_of(optimizer):
            own = (
                w for w in weights_of(optimizer) if id(w) in self._indices or not w.requires_grad
            )
            size, in_tree = sum(weight.nbytes for weight in own), broadcasts_in_tree(optimizer)
            self._runtime.ledger.count_broadcast(size, ranks, in_tree)

    def _indices_of(self, optimizer: Optimizer) -> set[int]:
        known = self._indices.keys() & map(id, weights_of(optimizer))
        return set(map(self._indices.__getitem__, known))

    def _follow(self, parameters: list[torch.Tensor], linear: bool) -> None:
        self.parameters = parameters
        undecided = self.compression._undecided
        self.updates = UpdateTracker(parameters, undecided, self._in_place, linear)
        self._indices, self._noise, self._bound, self._means_summed = {}, None, 0.0, 0
