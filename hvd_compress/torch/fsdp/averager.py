"""The front end for FSDP2: each shard is averaged among its replicas when a backward pass ends.

FSDP's streams have joined the caller's by then, and every gradient of the pass is final.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..._version import __version__
from ...compressors import Compressor
from ...exchange import Outcome, Runtime
from ...policies import rules
from ...state import Sharding, TensorSpec, check_dtype, user_names
from ...transport import signals
from .. import back_ends
from ..loops import optimizers
from .exchange import ShardExchange
from .mesh import Mesh
from .seam import Shard, ShardedModel, local


def attach_fsdp(
    compression: Compressor, root: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> Callable[[torch.optim.Optimizer], None]:
    runtime, model = compression._runtime, ShardedModel(root)
    mesh = Mesh(model.ranks, model.replicate_group, model.shard_group, model.device)
    aliases = {parameter: name for name, parameter in root.named_parameters()}
    plain = dict(zip(aliases, user_names(list(aliases.values()))))
    position = {parameter: number for number, parameter in enumerate(aliases)}
    shards = sorted(model.shards, key=lambda shard: position[shard.registered])
    names = {shard: (plain[shard.registered], aliases[shard.registered]) for shard in shards}
    facts: dict[str, object] = {"the hvd_compress version": __version__}
    facts.update({f"the option {k}": v for k, v in runtime.config.items() if k != "threads"})
    for shard, (name, _) in names.items():
        facts[f"the tensor {name!r}"] = f"{shard.reduce_dtype} {shard.whole_shape}"
        facts[f"the dimension on which {name!r} is sharded"] = shard.dim
    mesh.require_equal(facts)
    mesh.find_hosts(runtime.options.hierarchical)

    averager = _Averager(runtime, model, mesh, names, optimizer)
    with mesh.together():  # Stored state may fit some shards and not others.
        averager.check()
    with mesh.together():
        averager.declare()
    model.install(averager.after_backward)
    averager.follow(optimizer)
    follow = weakref.WeakMethod(averager.follow)  # The averager would keep the model alive.
    return lambda other: follow()(other)  # type: ignore[misc]


class _Averager:
    """Turns the shards' pending gradients into means, and adds those to what the loop sees."""

    def __init__(
        self,
        runtime: Runtime,
        model: ShardedModel,
        mesh: Mesh,
        names: dict[Shard, tuple[str, str]],
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        self._runtime, self._model, self._mesh = runtime, model, mesh
        self._names, self._optimizer = names, optimizer
        #: It is made in the first step, since the weights may be on the meta device until then.
        self._exchange: ShardExchange | None = None
        self._overflowed = False
        self._sharding = Sharding(mesh.places())

    def check(self) -> None:
        """Refuse an optimizer or a loaded state that does not fit, before anything changes."""
        runtime, shards = self._runtime, self._mesh.shards
        if runtime.connect is None and runtime.store.tensors:
            runtime.store.check_shard((shards.rank, shards.size))
        if self._optimizer is None:
            rules.require_rate(runtime.options, "attach", "pass it optimizer=")
        else:
            optimizers.check(runtime, self._optimizer, warn=dist.get_rank() == 0)

    def declare(self) -> None:
        """Announce the weights, so that their state can be loaded before the first step."""
        runtime, store, mesh = self._runtime, self._runtime.store, self._mesh
        runtime.join(("fsdp", *map(tuple, self._model.ranks)), lambda: mesh.everyone)
        store.shard = mesh.shards.rank, mesh.shards.size
        store.sharding = self._sharding = store.sharding or self._sharding
        for shard, (name, _) in self._names.items():  # Frozen weights may have stored state too.
            self._sharding.weights.setdefault(name, (shard.whole_shape, shard.dim))
        runtime.note_names(itertools.chain(*self._names.values()))
        runtime.declare([self._describe(s) for s in self._names if s.parameter.requires_grad])

    def follow(self, optimizer: torch.optim.Optimizer | None) -> None:
        self._optimizer, self._exchange = optimizer, None
        optimizers.after_each_step(optimizer, self.applied_by)

    def applied_by(self, optimizer: torch.optim.Optimizer) -> None:
        if self._exchange is not None:
            self._exchange.applied_by(optimizer)

    def after_backward(self, due: list[Shard]) -> None:
        if not due:
            return
        self._model.join_streams()
        try:
            with signals.deferred(), torch.no_grad():
                self._average(set(due))
        finally:
            for shard in due:
                shard.pending = None

    def _average(self, due: set[Shard]) -> None:
        shards, spoiled, error = list(self._names), False, None
        try:
            if any(shard.pending is not None for shard in due):  # `autograd.grad` leaves none.
                self._check_loop()
            spoiled = self._overflowed and not all(map(_has_finite_gradient, shards))
        except Exception as refusal:
            error = refusal
        # Replicas may have used different weights, and must still send the same tensors.
        flags = [shard in due and shard.pending is not None for shard in shards]
        flags += [shard.parameter.requires_grad for shard in shards]
        spoiled, *flags = self._mesh.any([spoiled, *flags], error)
        used = set(itertools.compress(shards, flags))
        if not used:
            return
        trained = used.union(itertools.compress(shards, flags[len(shards) :]))
        exchange, gradients = self._prepare(trained, used)

        finite = False
        try:
            finite = self._exchange_means(exchange, gradients, used, spoiled)
        except Exception as failure:
            error = failure
        try:
            (self._overflowed,) = self._mesh.any([not finite], error)
        except Exception:
            if finite:
                self._drop()
            raise
        if finite and self._overflowed:  # Another shard is not finite, so all ranks must skip.
            self._drop()
            self._runtime.ledger.skipped_steps += 1
            for shard in used:
                local(shard.pending).fill_(math.nan)
        for shard in used:
            if shard.parameter.grad is None:
                shard.swap()
            else:
                local(shard.parameter.grad).add_(local(shard.pending))

    def _check_loop(self) -> None:
        self._model.check_hooks()
        if self._optimizer is not None:
            optimizers.check(self._runtime, self._optimizer)
        if self._exchange is not None and rules.moves_every_weight(self._runtime.options):
            watch = self._exchange.watch
            if watch.holds_means() and not watch.weights_moved():
                raise ValueError(
                    "the compressor's momentum and weight_decay would count twice in a second "
                    "exchange of gradients that already hold a mean. Accumulate under "
                    "the whole model's set_requires_all_reduce(False) or "
                    "set_requires_gradient_sync(False)."
                )

    def _prepare(
        self, trained: set[Shard], used: set[Shard]
    ) -> tuple[ShardExchange, list[torch.Tensor]]:
        """The mesh must hear of a failure here, or its other ranks would send to one that has left.

        A weight joins the engine once it is thawed, so frozen ones cost nothing until then.
        """
        runtime, mesh, exchange = self._runtime, self._mesh, self._exchange
        wanted = trained.union(exchange.shards if exchange else ())
        if renew := exchange is None or len(wanted) > len(exchange.shards):
            with mesh.together():
                shards = [shard for shard in self._names if shard in wanted][::-1]
                runtime.declare(specs := list(map(self._describe, shards)))
                kernels = back_ends.choose(runtime, {s.parameter.device for s in shards})
        with mesh.together():
            if renew or exchange is None:
                how = mesh.replicas, self._optimizer, kernels
                exchange = ShardExchange(runtime, shards, specs, *how)
                mesh.note_layout(runtime.ledger)
            exchange.prepare()
            gradients = [self._offer(shard, shard in used) for shard in exchange.shards]
        self._exchange = exchange
        return exchange, gradients

    def _exchange_means(
        self,
        exchange: ShardExchange,
        gradients: list[torch.Tensor],
        used: set[Shard],
        spoiled: bool,
    ) -> bool:
        """Put the means in place of the pending gradients, and say whether they are finite."""
        idle = [i for i, shard in enumerate(exchange.shards) if shard not in used]
        while True:
            exchange.begin()
            exchange.freeze(idle)
            exchange.submit(range(len(gradients)), gradients)
            outcome = exchange.finish(lambda: not spoiled, {})
            if outcome.has_means:
                break
        if idle:  # FSDP itself would have sent nothing for these.
            self._runtime.ledger.count_idle(exchange.engine.specs[i].key for i in idle)
        return outcome is Outcome.FINITE

    def _offer(self, shard: Shard, used: bool) -> torch.Tensor:
        """This replica's gradient, which is zero for a weight that it has not used."""
        if not used:
            return local(shard.zeros())
        if shard.pending is None:
            shard.pending = shard.zeros()
        gradient = local(shard.pending)
        return gradient.mul_(self._mesh.replicas.size) if shard.is_summed else gradient

    def _drop(self) -> None:
        assert self._exchange is not None
        self._exchange.watch.dropped()

    def _describe(self, shard: Shard) -> TensorSpec:
        (name, alias), names = self._names[shard], self._runtime.names
        dtype = check_dtype(name, str(shard.reduce_dtype).removeprefix("torch."))
        spec = names.find(shard) or names.add(shard, name, shard.shape, dtype, alias)
        self._sharding.weights[spec.key] = shard.whole_shape, shard.dim
        return dataclasses.replace(spec, dtype=dtype, whole_size=shard.parameter.numel())


def _has_finite_gradient(shard: Shard) -> bool:
    gradient = shard.parameter.grad
    return gradient is None or bool(local(gradient).isfinite().all())
