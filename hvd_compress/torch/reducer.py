"""Takes the place of the hooks and of `synchronize` in Horovod's optimizer.

Hooks encode and send on the thread of the backward pass, and `synchronize` decodes. There is no
thread of our own. A step that needs a handshake leaves everything to `synchronize`, where ranks
may wait for each other.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any

import horovod.torch as hvd
import torch

from ..exchange import Runtime, Transport
from ..exchange.runtime import is_elastic
from . import groups, sparse, tensors
from .transport import connect

_TOO_MANY_PASSES = (
    "Gradients were computed more than backward_passes_per_step times before a call to step(). "
    "Increase backward_passes_per_step to accumulate gradients locally."
)
_CHANGED_EARLY = (
    "the gradient of {} changed between backward() and the exchange, which had already read it. "
    "Call optimizer.synchronize() before clipping or unscaling, and then step inside "
    "`with optimizer.skip_synchronize():`."
)
_REPLACED = (
    "a newer DistributedOptimizer has taken over weights of this one. Give each weight to one "
    "optimizer, or stop using the older one."
)
# Python runs several times slower in the caches that a layer leaves, so hooks only take note of
# gradients until this many values are ready.
_BATCH_VALUES = 1 << 20
# The reducer of each weight, by the weight's id.
_owners: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class _Slot:
    parameter: torch.Tensor
    name: str
    group: int
    key: str = ""  # once it has been trainable
    size: int = 0
    passes: int = 0  # backward passes in this step
    index: int | None = None  # in the engine, unless it bypasses that
    sparse_dimensions: int = 0
    #: The gradient when its last hook fired, with its version then.
    seen: tuple[torch.Tensor, int] | None = None
    sent: torch.Tensor | None = None
    mean: Any = None  # a weak reference to the last result


class Reducer:
    def __init__(self, optimizer: Any, runtime: Runtime) -> None:
        self._optimizer, self._runtime = optimizer, runtime
        process_set = optimizer.process_set
        runtime.join(("torch", process_set.process_set_id), lambda: connect(process_set))
        runtime.check_optimizer(groups.traits(optimizer), warn=hvd.rank() == 0)
        groups.rates(runtime, optimizer, ())
        self._hooked = process_set.included() and (hvd.size() > 1 or is_elastic())
        self._slots: list[_Slot] = []
        self._frozen: list[_Slot] = []
        self._group_count = 0
        self._lender: tensors.Lender | None = None
        self._lock = threading.Lock()  # Each device's backward pass has a thread.
        self._hooks: list[Any] = []
        self._retired = self._overlapping = self._late_rates = False
        self._rates: list[float] | None = None
        self._ready: list[_Slot] = []
        self._ready_values = 0
        self._batch_values = min(_BATCH_VALUES, runtime.options.bucket_bytes // 16)
        self._enlist()

    def synchronize(self) -> None:
        optimizer, options = self._optimizer, self._runtime.options
        if self._retired:
            raise RuntimeError(_REPLACED)
        if optimizer.process_set.included():
            if self._hooked or options.momentum or options.weight_decay:
                try:
                    self._exchange()
                finally:
                    self.reset()
            else:
                self._runtime.ledger.count_alone()
        optimizer._synchronized = True

    def holds_means(self) -> bool:
        """Whether the gradients are still those of the last `synchronize`, clipped or not."""
        if self._optimizer._handles or not self._optimizer._synchronized:
            return False
        return all(slot.mean and slot.mean() is slot.parameter.grad for slot in self._slots)

    def reset(self) -> None:
        """Be ready for a new step. One that was cut short leaves its messages' names taken."""
        optimizer = self._optimizer
        if self._lender and not self._lender.engine.settled:
            self._lender.engine.abandon()
            self._lender = None
        optimizer._handles.clear()
        self._overlapping, self._ready, self._ready_values = False, [], 0
        for slot in self._slots:
            slot.seen, slot.sent, slot.passes = None, None, 0

    def _enlist(self) -> None:
        """Take on the weights that are new to the optimizer, or newly trainable."""
        optimizer, runtime = self._optimizer, self._runtime
        for number, group in enumerate(optimizer.param_groups):
            for place, p in enumerate(group["params"] if number >= self._group_count else ()):
                name = optimizer._parameter_names.get(p, f"allreduce.noname.{number}.{place}")
                self._frozen.append(_Slot(p, name, number))
        self._group_count = len(optimizer.param_groups)
        woken = {id(s.parameter): s for s in self._frozen if s.parameter.requires_grad}.values()
        specs = [tensors.describe(runtime, slot.name, slot.parameter) for slot in woken]
        runtime.store.declare({spec.key: spec.shape for spec in specs})
        self._frozen = [slot for slot in self._frozen if not slot.parameter.requires_grad]
        for slot, spec in zip(woken, specs):
            slot.key, slot.size = spec.key, spec.size
            self._slots.append(slot)
            if older := _owners.get(id(slot.parameter)):
                older._retire()
            _owners[id(slot.parameter)] = self
            if self._hooked:
                self._hooks.append(_hook(weakref.ref(self), slot))

    def _retire(self) -> None:
        self._retired = True
        self.reset()
        self._lender = None
        while self._hooks:
            self._hooks.pop().remove()

    def _is_stale(self) -> bool:
        return (
            self._lender is None
            or self._lender.engine.transport.expired()
            or self._group_count != len(self._optimizer.param_groups)
            or any(slot.parameter.requires_grad for slot in self._frozen)
        )

    def _on_gradient(self, slot: _Slot) -> None:
        optimizer, parameter = self._optimizer, slot.parameter
        passes_left = optimizer.backward_passes_per_step - slot.passes - 1
        if passes_left < 0:
            raise AssertionError(_TOO_MANY_PASSES)
        if not optimizer._handles:
            if not self._late_rates and not self._is_stale():
                self._begin()
                self._overlapping = True
            optimizer._handles[parameter] = None, None  # `zero_grad` refuses while there are any.
        slot.passes += 1
        if not passes_left:
            gradient = parameter.grad
            slot.seen = gradient, gradient._version
            if self._overlapping and slot.index is not None:
                self._ready.append(slot)
                self._ready_values += slot.size
                if self._ready_values >= self._batch_values:
                    self._submit(self._ready)

    def _begin(self) -> None:
        assert self._lender is not None
        optimizer, runtime = self._optimizer, self._runtime
        runtime.check_optimizer(groups.traits(optimizer), warn=False)
        self._rates = groups.rates(runtime, optimizer, self._groups)
        self._lender.engine.begin(runtime.options.current_scale(), self._rates)

    def _submit(self, slots: list[_Slot]) -> None:
        assert self._lender is not None
        self._ready, self._ready_values = [], 0
        self._lender.submit(map(_take_gradient, slots))

    def _exchange(self) -> None:
        optimizer, runtime = self._optimizer, self._runtime
        changed = [slot.name for slot in self._slots if _has_changed(slot)]
        if not self._overlapping:
            if changed:
                raise RuntimeError(_CHANGED_EARLY.format(changed[0]))
            if self._is_stale():
                self._connect()
            self._begin()
        elif self._rates != groups.rates(runtime, optimizer, self._groups):
            self._late_rates = True  # This loop sets the rate after backward(), so wait for it.
        assert self._lender is not None
        gathers = {s: self._start_gather(s) for s in reversed(self._slots) if s.index is None}
        self._submit([s for s in reversed(self._slots) if s.sent is None and s not in gathers])
        finite = True
        for slot, wait in gathers.items():
            slot.sent = wait()
            finite = finite and bool(slot.sent.values().isfinite().all())
        self._lender.finish(groups.decays(runtime, optimizer, self._groups), finite)
        for slot in self._slots:
            mean = slot.sent
            if slot.sparse_dimensions:
                mean = sparse.as_sparse(mean, slot.sparse_dimensions)
            if slot.parameter.grad is not mean:
                slot.parameter.grad = mean
            slot.mean = weakref.ref(mean)
        if changed:  # Only now, so that no rank is left waiting for this one.
            raise RuntimeError(_CHANGED_EARLY.format(changed[0]))

    def _start_gather(self, slot: _Slot) -> Any:
        optimizer, gradient = self._optimizer, slot.parameter.grad
        if gradient is None:
            gradient = torch.zeros_like(slot.parameter)
        gradient = sparse.as_sparse(gradient.detach(), slot.sparse_dimensions)
        summed, ledger = optimizer.op == hvd.Sum, self._runtime.ledger
        return sparse.start_gather(slot.key, gradient, summed, optimizer.process_set, ledger)

    def _connect(self) -> None:
        optimizer, runtime, options = self._optimizer, self._runtime, self._runtime.options
        self._lender = None
        self._enlist()
        transport = connect(optimizer.process_set)
        assert transport is not None
        self._agree_on_sparse(transport)
        # Momentum and decay reach every row, so with them no gradient stays sparse.
        densify = optimizer.sparse_as_dense or options.momentum or options.weight_decay
        coded = [slot for slot in reversed(self._slots) if densify or not slot.sparse_dimensions]
        places = {slot: index for index, slot in enumerate(coded)}
        for slot in self._slots:
            slot.index = places.get(slot)
        self._groups = [slot.group for slot in coded]
        specs = [tensors.describe(runtime, slot.name, slot.parameter) for slot in coded]
        parameters = [slot.parameter for slot in coded]
        self._lender = tensors.Lender(
            runtime, parameters, specs, transport, optimizer.op == hvd.Sum
        )

    def _agree_on_sparse(self, transport: Transport) -> None:
        """A weight is sparse on all ranks if it is on any, even on those that did not use it."""
        always = int(isinstance(self._optimizer, torch.optim.SparseAdam))
        own = {}
        for slot in self._slots:
            gradient = slot.parameter.grad
            is_sparse = gradient is not None and gradient.is_sparse
            if (
                dimensions := gradient.sparse_dim()
                if is_sparse
                else slot.sparse_dimensions or always
            ):
                own[slot.key] = dimensions
        everyone = transport.gather_json("hvd_compress.sparse", own)
        for slot in self._slots:
            slot.sparse_dimensions = max(theirs.get(slot.key, 0) for theirs in everyone)


def _hook(reference: weakref.ref[Reducer], slot: _Slot) -> Any:
    """The weight does not keep the reducer alive, so a dropped optimizer frees its buffers."""
    find = weakref.ref(slot)

    def hook(parameter: torch.Tensor) -> None:
        if reducer := reference():
            with reducer._lock:
                reducer._on_gradient(find())  # type: ignore[arg-type]

    return slot.parameter.register_post_accumulate_grad_hook(hook)


def _take_gradient(slot: _Slot) -> tuple[int, torch.Tensor]:
    assert slot.index is not None
    gradient = slot.parameter.grad
    if gradient is None:
        gradient = torch.zeros_like(slot.parameter)
    elif gradient.is_sparse or gradient.requires_grad:
        gradient = gradient.detach().to_dense()
    slot.sent = gradient
    return slot.index, gradient


def _has_changed(slot: _Slot) -> bool:
    if slot.seen is None:
        return False
    gradient, version = slot.seen
    return slot.parameter.grad is not gradient or gradient._version != version
