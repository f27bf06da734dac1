"""Takes the place of the hooks and of `synchronize` in Horovod's optimizer.

The means are those of whatever the gradients hold when `synchronize` is called. Hooks only get a
head start, by encoding and sending on the thread of the backward pass. A step that needs a
handshake leaves everything to `synchronize`, where ranks may wait.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import horovod.torch as hvd
import torch
from horovod.torch.optimizer import _DistributedOptimizer

from ...compressors import Compressor
from ...exchange import StepContext
from ...policies import rules
from ...transport import signals
from ...transport.group import is_elastic
from ...transport.horovod_torch import connect
from .. import back_ends
from ..loops import gains
from ..loops.loop import Loop
from ..loops.samples import is_blank
from .arrivals import Arrivals
from .overlap import Overlap
from .owners import claim
from .sparse import SparseGradients
from .speculation import Speculation
from .weights import Weights

T = TypeVar("T")

_TOO_MANY_PASSES = (
    "Gradients were computed more than backward_passes_per_step times before a call to step(). "
    "Increase backward_passes_per_step to accumulate gradients locally."
)
_REPLACED = (
    "a newer DistributedOptimizer has taken over weights of this one. Give each weight to one "
    "optimizer, or stop using the older one."
)
# What a rank tells the others in the vote.
_FROM_BACKWARD, _WAITED_LONG = 1, 2


class Synchronizer:
    def __init__(self, optimizer: _DistributedOptimizer, compression: Compressor) -> None:
        self.optimizer, self.compression = optimizer, compression
        self._runtime, process_set = compression._runtime, optimizer.process_set
        self._runtime.join(("torch", process_set.process_set_id), lambda: connect(process_set))
        self._loop = Loop(compression, [optimizer], warn=process_set.rank() == 0)
        self._hooked = process_set.included() and (hvd.size() > 1 or is_elastic())
        self._weights = Weights(optimizer, self._runtime)
        #: The index in the exchange of each weight that does not go around it, by the weight's id.
        self._indices: dict[int, int] = {}
        self._sparse = SparseGradients(optimizer, self._runtime)
        self._arrivals, self._overlap = Arrivals(self._on_gradients), Overlap(self._runtime.ledger)
        weakref.finalize(self, self._arrivals.remove)
        self._lock = threading.Lock()  # Each device's backward pass has a thread.
        self._retired = self._stepping = self._after_backward = False
        #: The ids of the weights that were frozen in the step's backward passes.
        self._frozen: set[int] = set()
        self._speculation: Speculation | None = None
        #: The buckets of each weight in the speculation, by its number among the arrivals.
        self._buckets_of: list[list[int]] = []
        self._means: _Means | None = None
        self._enlist()

    @torch.compiler.disable
    def synchronize(self) -> None:
        """Put the means in the gradients' place.

        A second call exchanges what was added since the first, which on another rank may be more
        than nothing. After a scaler, or with momentum or decay, nothing can be added.
        """
        means, updates = self._means, self._loop.updates
        # Gradients that were copied in by hand could be new ones in the same tensors.
        known = means and (means.from_backward or means.unscaled)
        if means and known and self._holds_means() and not updates.weights_moved():
            if means.unscaled or rules.moves_every_weight(self._runtime.options):
                return
            updates.before_addition()
        self._synchronize()

    def before_unscale(self, scaler: Any) -> None:
        """A GradScaler must judge the means, or only ranks that overflowed would skip a step."""
        self._loop.scaler = scaler  # This rank may have had no backward pass.
        if not (self._means and not self._means.unscaled and self._holds_means()):
            self._means = None
            self.optimizer.synchronize()
        if self._means:
            self._means.unscaled = True

    @torch.compiler.disable
    def step(
        self, update: Callable[[Callable[[], T] | None], T], closure: Callable[[], T] | None
    ) -> T:
        """Run the optimizer's own `update`, and commit the step whose means that applies."""
        optimizer = self.optimizer
        synchronizes = optimizer._should_synchronize

        def reduce() -> None:
            if synchronizes and not self._holds_means():
                gains.undo(optimizer)  # Its hook has run, and took the gradients for final.
                if self._means and self._means.from_backward:
                    self._loop.updates.before_addition()  # Other tensors may hold the means.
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
                gains.undo(optimizer)
                self._loop.updates.abort()
                self._means = None
                self.reset()
                raise
            finally:
                optimizer._should_synchronize = synchronizes
            self._loop.after_step(optimizer)  # Its hook may run only after the signals' handlers.
            self._means, self._loop.updates.fresh = None, False
            if self._after_backward:  # Local gradients were applied, so `zero_grad` must refuse.
                optimizer._handles[None] = None, None
        return result

    def zero_grad(self) -> None:
        """Gradients that have not been exchanged are dropped. The means' fate shows later."""
        if self._after_backward and not self.optimizer._handles:
            self._drop_gradients()
        self._means = None

    def reset(self) -> None:
        """Forget a backward pass that has not been exchanged."""
        if self._after_backward:
            self._drop_gradients()
        self.optimizer._handles.clear()

    def _drop_gradients(self) -> None:
        self._loop.updates.hand_over()  # The means that they were added to are gone too.
        self._abort_speculation()
        self._overlap.note_drop()
        self._arrivals.reset()
        self._after_backward = False

    def _abort_speculation(self) -> None:
        speculation, self._speculation = self._speculation, None
        if speculation:
            speculation.work.attempt.abort()

    def _holds_means(self) -> bool:
        """Whether the gradients are still those of the last exchange, clipped or not."""
        if self._after_backward or self._means is None:
            return False
        return self._means.are(self._weights.gradients()) and self._loop.updates.holds_means()

    def _enlist(self) -> None:
        for parameter in self._weights.enlist():
            claim(parameter, self)
            if self._hooked:
                self._arrivals.add(parameter)

    def retire(self) -> None:
        self.reset()
        self._loop.updates.conclude()
        self._retired, self._loop.exchange, self._means = True, None, None
        self._loop.parameters.clear()
        self._arrivals.remove()

    def _on_gradients(self, last: int) -> None:
        with self._lock:
            arrivals, trained = self._arrivals, self._weights.trained
            arrivals.most_passes = self.optimizer.backward_passes_per_step
            if arrivals.passes[last] > arrivals.most_passes:
                raise AssertionError(_TOO_MANY_PASSES)
            if not self._after_backward:
                self._loop.note_backward()
                self._after_backward, self._frozen = True, self._weights.frozen()
            final = [trained[number] for number in arrivals.take_final()]
            if self._overlap.auditing:
                self._overlap.note_arrival(trained[last].grad)
                return
            if not ((speculation := self._open_speculation()) or self._may_speculate()):
                arrivals.mute()
                return
            if not (speculation or final):
                arrivals.await_any()
                return
            indices = self._indices
            if not speculation:
                self._runtime.ledger.note_gradient()
                self._frozen &= self._weights.frozen()
                speculation = self._speculation = Speculation(self._loop.start(self._context()))
                known = speculation.work.attempt.pipeline.buckets_of
                self._buckets_of = [
                    known[indices[key]] if key in indices else [] for key in map(id, trained)
                ]
            dense = {
                indices[id(p)]: g
                for p in final
                if id(p) in indices and (g := p.grad) is not None and not g.is_sparse
            }
            if dense:
                speculation.add(list(dense), list(dense.values()))
            arrivals.await_buckets(self._buckets_of, speculation.work.attempt.missing)

    def _open_speculation(self) -> Speculation | None:
        """Loading a state aborts it."""
        early = self._speculation
        return early if early and not early.work.attempt.ended else None

    def _may_speculate(self) -> bool:
        """Whether a step can start in a hook, where nothing may wait for another rank."""
        if (exchange := self._loop.exchange) is None or not exchange.usable or exchange.busy:
            return False
        wanted = self._overlap.allowed and (self._overlap.pays or exchange.tuning)
        return wanted and not (self._weights.have_changed() or self._loop.updates.accumulated)

    def _context(self) -> StepContext:
        """A weight that is frozen after `backward()` still takes that step."""
        ids = self._frozen if self._after_backward else self._weights.frozen()
        parameters = self._loop.parameters
        indices = [self._indices[i] for i in ids & self._indices.keys()]
        frozen = sorted(index for index in indices if is_blank(parameters[index].grad))
        return self._loop.context(frozen, revocable=True)

    def _synchronize(self) -> None:
        optimizer, runtime = self.optimizer, self._runtime
        if self._retired:
            raise RuntimeError(_REPLACED)
        if optimizer.process_set.included():
            if self._hooked or rules.moves_every_weight(runtime.options):
                self._overlap.note_step(self._weights.gradients())
                try:
                    with signals.deferred():
                        while not self._exchange_gradients():
                            pass
                finally:
                    self._abort_speculation()
                    optimizer._handles.clear()
                    self._arrivals.reset()
                    self._after_backward = False
            else:
                runtime.ledger.count_alone()
        optimizer._synchronized = True

    def _exchange_gradients(self) -> bool:
        """False means that the step must start anew, with other gradients, settings or weights."""
        loop, early = self._loop, self._open_speculation()
        if early and (work := early.work).exchange.usable:
            if work.context != self._context() or self._weights.have_changed():
                work.attempt.withdraw()
        else:
            self._abort_speculation()
            self._connect()
            early, work = None, loop.start(self._context())
        own, stale = [parameter.grad for parameter in loop.parameters], work.attempt.withdrawn
        gradients = [
            g if g is not None and not (g.is_sparse or g.requires_grad) else _dense(p, g)
            for p, g in zip(loop.parameters, own)
        ]
        work.add(range(len(gradients)), gradients)
        if early:
            early.verify()
        flags = _FROM_BACKWARD * self._after_backward | _WAITED_LONG * self._overlap.waited_long
        if not loop.wait(work, flags).has_means:
            if work.attempt.withdrawn:
                dropped = not stale and all(map(is_blank, own))
                self._overlap.note_drop() if dropped else self._overlap.stop()
            return False
        self._speculation, everyone = None, work.attempt.flags
        all_waited = all(flags & _WAITED_LONG for flags in everyone)
        self._overlap.note_exchange(work.attempt, bool(early), all_waited)
        resting = set(work.exchange.frozen.resting)
        for index, (parameter, before, mean) in enumerate(zip(loop.parameters, own, gradients)):
            if index in resting:
                if before is not None:
                    before.zero_()
            elif mean is not before:
                parameter.grad = mean
        loop.deliver(work, self._sparse.exchange(), applied_next=self._stepping)
        if not self._stepping:
            from_backward = any(flags & _FROM_BACKWARD for flags in everyone)
            self._means = _Means(self._weights.gradients(), from_backward)
        return True

    def _connect(self) -> None:
        """Make a new exchange, unless all ranks can go on with the last one."""
        loop, optimizer = self._loop, self.optimizer
        loop.updates.conclude()
        if (exchange := loop.exchange) and exchange.usable:
            exchange.drain()  # This may show that another rank has retired it.
            if exchange.usable and self._weights.have_changed():
                exchange.retire()
            if exchange.usable:
                return
        exchange = loop.exchange = None
        self._enlist()
        group, specs = connect(optimizer.process_set), self._weights.specs()
        assert group is not None
        bypassed = self._sparse.agree(group, {spec.key: p for p, spec in specs.items()})
        coded = [p for p in reversed(specs) if specs[p].key not in bypassed]
        self._indices = {id(parameter): index for index, parameter in enumerate(coded)}
        kernels = back_ends.choose(self._runtime, {p.device for p in coded})
        loop.connect(coded, [specs[p] for p in coded], group, kernels, optimizer.op == hvd.Sum)
        self._overlap.note_weights(coded)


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
