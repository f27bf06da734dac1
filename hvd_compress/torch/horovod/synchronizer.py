"""Takes the place of the hooks and of `synchronize` in Horovod's optimizer.

The means are those of whatever the gradients hold when `synchronize` is called. Hooks only get a
head start, by encoding and sending on the thread of the backward pass. There is no thread of our
own. A step that needs a handshake leaves everything to `synchronize`, where ranks may wait.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import horovod.torch as hvd
import torch
from horovod.torch.optimizer import _DistributedOptimizer

from ...exchange import Outcome, Runtime
from ...exchange.handshake import Disagreement
from ...policies import rules
from ...state import TensorSpec, user_names
from ...transport import signals
from ...transport.group import is_elastic
from ...transport.horovod_torch import connect
from ..loops import optimizers
from ..loops.loop import is_blank
from ..work import GradientExchange, describe
from .arrivals import Arrivals
from .frozen import FROZEN, Frozen
from .overlap import Overlap
from .sparse import SparseGradients

T = TypeVar("T")

_TOO_MANY_PASSES = (
    "Gradients were computed more than backward_passes_per_step times before a call to step(). "
    "Increase backward_passes_per_step to accumulate gradients locally."
)
_REPLACED = (
    "a newer DistributedOptimizer has taken over weights of this one. Give each weight to one "
    "optimizer, or stop using the older one."
)
# Hooks hand over their gradients once this many values are ready.
_BATCH_VALUES = 1 << 20
# The synchronizer of each weight, by the weight's id.
_owners: weakref.WeakValueDictionary[int, Synchronizer] = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class _Weight:
    parameter: torch.Tensor
    name: str
    alias: str
    index: int | None = None  # in the engine, unless it goes around that


class Synchronizer:
    def __init__(self, optimizer: _DistributedOptimizer, runtime: Runtime) -> None:
        self._optimizer, self._runtime = optimizer, runtime
        process_set = optimizer.process_set
        runtime.join(("torch", process_set.process_set_id), lambda: connect(process_set))
        optimizers.check(runtime, optimizer, warn=hvd.rank() == 0)
        self._hooked = process_set.included() and (hvd.size() > 1 or is_elastic())
        aliases = list(optimizer._parameter_names.values())
        self._names = dict(zip(aliases, user_names(aliases)))
        runtime.note_names([*aliases, *self._names.values()])
        #: The weights that have been trainable, and those that have not.
        self._weights: list[_Weight] = []
        self._untrained: list[_Weight] = []
        self._group_sizes: list[int] = []
        self._exchange: GradientExchange | None = None
        self._sparse = SparseGradients(optimizer, runtime)
        self._arrivals, self._overlap = Arrivals(self._on_gradients), Overlap(runtime.ledger)
        weakref.finalize(self, self._arrivals.remove)
        self._lock = threading.Lock()  # Each device's backward pass has a thread.
        self._retired = self._stepping = self._after_backward = False
        self._means: _Means | None = None
        self._frozen = Frozen()
        self._enlist()

    @torch.compiler.disable
    def synchronize(self) -> None:
        """Put the means in the gradients' place.

        A second call exchanges what was added since the first, which on another rank may be more
        than nothing. After a scaler, or with momentum or decay, nothing can be added.
        """
        means, watch = self._means, self._exchange and self._exchange.watch
        # Gradients that were copied in by hand could be new ones in the same tensors.
        known = means and (means.from_backward or means.unscaled)
        if means and known and watch and self._holds_means() and not watch.weights_moved():
            if means.unscaled or rules.moves_every_weight(self._runtime.options):
                return
            watch.note_addition()
        self._synchronize()

    def before_unscale(self) -> None:
        """A GradScaler must judge the means, or only ranks that overflowed would skip a step."""
        if not (self._means and not self._means.unscaled and self._holds_means()):
            self._means = None
            self._optimizer.synchronize()
        if self._means:
            self._means.unscaled = True

    @torch.compiler.disable
    def step(
        self, update: Callable[[Callable[[], T] | None], T], closure: Callable[[], T] | None
    ) -> T:
        """Run the optimizer's own `update`, and commit the step whose means that applies."""
        optimizer = self._optimizer
        synchronizes = optimizer._should_synchronize

        def reduce() -> None:
            if synchronizes and not self._holds_means():
                if self._exchange and self._means and self._means.from_backward:
                    self._exchange.watch.note_addition()  # Other tensors may hold the means.
                self._stepping, self._means = closure is None, None
                try:
                    optimizer.synchronize()
                finally:
                    self._stepping = False
            optimizer._synchronized = False

        # Horovod reduces before it calls a closure, and so applies that closure's local gradients.
        def reduced() -> T:
            assert closure is not None
            loss = closure()
            reduce()
            return loss

        with signals.deferred():
            try:
                if closure is None:
                    reduce()
                optimizer._should_synchronize = False
                result = update(closure and reduced)
            except BaseException:
                self._drop()
                raise
            finally:
                optimizer._should_synchronize = synchronizes
            if self._exchange:
                self._exchange.applied_by(optimizer)
            self._means = None
            if self._after_backward:  # Local gradients were applied, so `zero_grad` must refuse.
                optimizer._handles[None] = None, None
        return result

    def zero_grad(self) -> None:
        """Gradients that have not been exchanged are dropped. The means' fate shows later."""
        if self._after_backward and not self._optimizer._handles:
            self._drop_gradients()
        self._means = None

    def reset(self) -> None:
        """Forget a backward pass that has not been exchanged."""
        if self._after_backward:
            self._drop_gradients()
        self._optimizer._handles.clear()

    def _drop(self) -> None:
        if self._exchange:
            self._exchange.watch.dropped()
        self._means = None
        self.reset()

    def _drop_gradients(self) -> None:
        if self._exchange:
            self._exchange.watch.earlier_means = {}
            if step := self._exchange.step:
                step.abort()
        self._overlap.note_drop()
        self._arrivals.reset()
        self._after_backward = False

    def _holds_means(self) -> bool:
        """Whether the gradients are still those of the last exchange, clipped or not."""
        if self._after_backward or self._means is None or self._exchange is None:
            return False
        gradients = [weight.parameter.grad for weight in self._weights]
        return self._means.are(gradients) and self._exchange.watch.holds_means()

    def _enlist(self) -> None:
        """Take on the weights that are new to the optimizer, or newly trainable."""
        optimizer = self._optimizer
        known = {id(weight.parameter) for weight in (*self._weights, *self._untrained)}
        for number, group in enumerate(optimizer.param_groups):
            for place, p in enumerate(group["params"]):
                if id(p) not in known:
                    alias = optimizer._parameter_names.get(p, f"allreduce.noname.{number}.{place}")
                    self._untrained.append(_Weight(p, self._names.get(alias, alias), alias))
        self._group_sizes = optimizers.group_sizes(optimizer)
        woken = {id(w.parameter): w for w in self._untrained if w.parameter.requires_grad}.values()
        self._runtime.declare(list(map(self._describe, woken)))
        self._untrained = [w for w in self._untrained if not w.parameter.requires_grad]
        for weight in woken:
            self._weights.append(weight)
            if older := _owners.get(id(weight.parameter)):
                older._retire()
            _owners[id(weight.parameter)] = self
            if self._hooked:
                self._arrivals.add(weight.parameter)

    def _describe(self, weight: _Weight) -> TensorSpec:
        return describe(self._runtime, weight.name, weight.alias, weight.parameter)

    def _retire(self) -> None:
        self.reset()
        self._runtime.store.settle()
        self._retired, self._exchange = True, None
        self._arrivals.remove()

    def _has_new_weights(self) -> bool:
        thawed = [weight for weight in self._untrained if weight.parameter.requires_grad]
        return bool(thawed) or self._group_sizes != optimizers.group_sizes(self._optimizer)

    def _on_gradients(self, last: int) -> None:
        with self._lock:
            arrivals, exchange = self._arrivals, self._exchange
            arrivals.most_passes = self._optimizer.backward_passes_per_step
            if arrivals.passes[last] > arrivals.most_passes:
                raise AssertionError(_TOO_MANY_PASSES)
            if not self._after_backward:
                self._after_backward = True
                self._frozen.note_backward([weight.parameter for weight in self._weights])
            weights = [self._weights[number] for number in arrivals.take_final()]
            if self._overlap.auditing:
                self._overlap.note_arrival(self._weights[last].parameter.grad)
                return
            if exchange is None or not (exchange.step or self._may_begin(exchange)):
                arrivals.mute()
                return
            arrivals.threshold = min(_BATCH_VALUES, self._runtime.options.bucket_bytes // 16)
            if weights and not exchange.step:
                exchange.begin(speculative=True)
            dense = {
                w.index: g
                for w in weights
                if w.index is not None and (g := w.parameter.grad) is not None and not g.is_sparse
            }
            if dense:
                exchange.submit(list(dense), list(dense.values()), early=True)

    def _may_begin(self, exchange: GradientExchange) -> bool:
        """Whether a step can begin in a hook, where nothing may wait for another rank."""
        ready = exchange.engine.usable and not exchange.engine.busy and not self._has_new_weights()
        wanted = self._overlap.allowed and (self._overlap.pays or exchange.engine.tuning)
        return ready and wanted and not exchange.watch.earlier_means

    def _synchronize(self) -> None:
        optimizer, runtime = self._optimizer, self._runtime
        if self._retired:
            raise RuntimeError(_REPLACED)
        if optimizer.process_set.included():
            if self._hooked or rules.moves_every_weight(runtime.options):
                self._overlap.note_step(weight.parameter.grad for weight in self._weights)
                try:
                    with signals.deferred():
                        # A second attempt may send whole gradients, so this is noted first.
                        accumulates = bool(self._exchange and self._exchange.watch.earlier_means)
                        while not (outcome := self._try_exchange(accumulates)).has_means:
                            accumulates &= outcome is not Outcome.RECOUNTED
                finally:
                    if self._exchange and (step := self._exchange.step):
                        step.abort()
                    optimizer._handles.clear()
                    self._arrivals.reset()
                    self._after_backward = False
            else:
                runtime.ledger.count_alone()
        optimizer._synchronized = True

    def _try_exchange(self, accumulates: bool) -> Outcome:
        exchange = self._current_exchange()
        began_early = exchange.step is not None
        step = exchange.step or exchange.begin(speculative=True)
        step.from_backward, step.slow_link = self._after_backward, self._overlap.waited_long
        stale = step.withdrawn or exchange.settings_changed() or self._has_new_weights()
        step.withdrawn = stale
        parameters = exchange.parameters
        own = [parameter.grad for parameter in parameters]
        frozen = self._frozen.find(parameters, exchange.engine.specs, self._after_backward)
        exchange.freeze(frozen)
        gradients = [
            g if g is not None and not (g.is_sparse or g.requires_grad) else _dense(p, g)
            for p, g in zip(parameters, own)
        ]
        exchange.submit(range(len(gradients)), gradients)
        facts = {
            FROZEN: sorted(exchange.engine.specs[i].key for i in frozen),
            "whether they accumulate on top of synchronize()": accumulates,
        }
        try:
            outcome = exchange.finish(self._sparse.gather, facts, applied_next=self._stepping)
        except Disagreement as error:
            place = exchange.engine.group, self._after_backward
            if error.fact != FROZEN or not self._frozen.settle(*place, not accumulates):
                raise
            return Outcome.REDO
        if outcome is Outcome.RENEW:
            self._exchange = None
        if not outcome.has_means:
            if step.withdrawn:
                dropped = not stale and all(map(is_blank, own))
                self._overlap.note_drop() if dropped else self._overlap.stop()
            return outcome
        self._overlap.note_exchange(step, began_early)
        still = set(frozen)
        for index, (parameter, before, mean) in enumerate(zip(parameters, own, gradients)):
            if index in still:
                if before is not None:
                    before.zero_()
            elif mean is not before:
                parameter.grad = mean
        self._sparse.deliver()
        if not self._stepping:
            self._means = _Means([w.parameter.grad for w in self._weights], step.from_backward)
        return outcome

    def _current_exchange(self) -> GradientExchange:
        exchange = self._exchange
        if exchange is not None and exchange.engine.usable:
            if exchange.step or not self._has_new_weights():
                return exchange
            exchange.engine.begin(renew=True).drain()
        optimizer, self._exchange = self._optimizer, None
        self._enlist()
        group = connect(optimizer.process_set)
        assert group is not None
        specs = {weight: self._describe(weight) for weight in reversed(self._weights)}
        bypassed = self._sparse.agree(group, {spec.key: w.parameter for w, spec in specs.items()})
        coded = [weight for weight, spec in specs.items() if spec.key not in bypassed]
        indices = {weight: index for index, weight in enumerate(coded)}
        for weight in self._weights:
            weight.index = indices.get(weight)
        self._exchange = GradientExchange(
            self._runtime,
            [weight.parameter for weight in coded],
            [specs[weight] for weight in coded],
            group,
            optimizer,
            optimizer.op == hvd.Sum,
        )
        self._overlap.note_weights(self._exchange.parameters)
        return self._exchange


class _Means:
    """Knows the tensors that an exchange left in the gradients, without keeping them alive."""

    def __init__(self, gradients: list[torch.Tensor | None], from_backward: bool) -> None:
        self._references = [None if g is None else weakref.ref(g) for g in gradients]
        self.from_backward, self.unscaled = from_backward, False

    def are(self, gradients: list[torch.Tensor | None]) -> bool:
        # Unscaling may replace a sparse gradient with another tensor.
        return False not in [
            g is None if known is None else g is not None and (g is known() or g.is_sparse)
            for known, g in zip(self._references, gradients)
        ]


def _dense(parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    return torch.zeros_like(parameter) if gradient is None else gradient.detach().to_dense()


def owner_of(optimizer: torch.optim.Optimizer) -> Synchronizer | None:
    """The synchronizer of this optimizer, or of one that it wraps and shares its groups with."""
    groups = optimizer.param_groups
    first = next((p for group in groups for p in group["params"] if p.requires_grad), None)
    owner = _owners.get(id(first))
    return owner if owner and owner._optimizer.param_groups is groups else None
