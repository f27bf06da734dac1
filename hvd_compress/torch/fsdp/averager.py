"""The front end for FSDP2: each shard is averaged among its replicas.

When a backward pass ends, FSDP's streams have joined the caller's and every gradient is final. The
mesh then agrees on what to send, unless it has a forecast of that and has begun already.
"""

from __future__ import annotations

import itertools
import math

import torch
import torch.distributed as dist

from ...compressors import Compressor
from ...exchange import Outcome, StepContext, handshake
from ...policies import rules
from ...state import user_names
from ...transport import signals
from ...transport.agreement import require_equal
from .. import back_ends
from ..local.steps import LocalSteps
from ..loops.loop import Loop
from ..loops.optimizers import require_own
from ..work import TensorWork, local
from .catalogue import Catalogue
from .local import LocalFsdp
from .mesh import Mesh
from .overlap import Attempt, Forecast
from .seam import Shard, ShardedModel, installed_in

# A flag in the vote: a gradient that the means are added to is not finite.
_SPOILED = 1


def attach_fsdp(
    compression: Compressor, root: torch.nn.Module, optimizers: list[torch.optim.Optimizer]
) -> Loop | LocalSteps:
    runtime, model = compression._runtime, installed_in(root)
    if not (model and model.runtime and model.runtime.provisional):
        model = ShardedModel(root)
    mesh = Mesh(model.layout)
    aliases = {parameter: name for name, parameter in root.named_parameters()}
    plain = dict(zip(aliases, user_names(list(aliases.values()))))
    position = {parameter: number for number, parameter in enumerate(aliases)}
    shards = sorted(model.shards, key=lambda shard: position[shard.registered])
    names = {shard: (plain[shard.registered], aliases[shard.registered]) for shard in shards}
    facts = handshake.facts_of(runtime)
    for shard, (name, _) in names.items():
        facts[f"the tensor {name!r}"] = f"{shard.reduce_dtype} {shard.whole_shape}"
        dims = shard.dim, model.layout.split_of(shard.parameter)
        facts[f"the dimension on which {name!r} is sharded"] = dims
    require_equal(mesh.everyone, facts)
    mesh.find_hosts(runtime.options.hierarchical)

    catalogue = Catalogue(runtime, model, mesh, names)

    # Nothing changes until all is checked. Stored state may fit some shards and not others.
    with mesh.together():
        if runtime.connect is None and runtime.store.tensors:
            runtime.store.check_shard(mesh.shard)
        require_own(optimizers, [shard.parameter for shard in shards])
        kind = LocalFsdp if runtime.options.local_steps else _Averager
        listener = kind(compression, catalogue, optimizers)
    with mesh.together():
        catalogue.declare()
    model.install(runtime, listener)
    return listener.loop


class _Averager:
    """Turns the shards' pending gradients into means, and adds those to what the loop sees."""

    def __init__(
        self, compression: Compressor, catalogue: Catalogue, optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self.loop = Loop(compression, optimizers, warn=dist.get_rank() == 0, in_place=False)
        self._runtime, self._catalogue = compression._runtime, catalogue
        self._model, self._mesh = catalogue.model, catalogue.mesh
        #: Those in the exchange. The first step makes it, as they may be on the meta device before.
        self._shards: list[Shard] = []
        self._overflowed = False
        self._forecast = Forecast(self._runtime.ledger.notes)
        self._attempt: Attempt | None = None

    def before_reduction(self, shards: list[Shard]) -> None:
        if self._attempt:
            self._attempt.expect_more(shards)

    def after_reduction(self, shards: list[Shard]) -> None:
        self._runtime.ledger.note_gradient()
        if final := self._forecast.final(shards):
            self._open_attempt().send(final)

    def after_backward(self, due: list[Shard]) -> None:
        self.loop.note_backward()
        if not due:
            return
        self._model.join_streams()
        self._model.join_own_stream()
        try:
            with signals.deferred(), torch.no_grad():
                own = {shard for shard in due if shard.pending is not None}
                if not (self._forecast.holds and self._finish_attempt(own)):
                    for shard in due:
                        shard.narrow()
                    self._average(own)
        finally:
            self._attempt = None
            self._forecast.end_pass()
            for shard in due:
                shard.pending = None

    def _open_attempt(self) -> Attempt:
        if self._attempt is None:
            assert self._forecast.used is not None
            what = self._shards, self._forecast.used, self._mesh.replicas.size
            self._attempt = Attempt(self.loop, self._model, *what, self._check_forecast)
        return self._attempt

    def _check_forecast(self) -> None:
        self._check(has_gradients=True)
        if any(
            shard.parameter.requires_grad for shard in {*self._catalogue.shards} - {*self._shards}
        ):
            raise LookupError("a weight was thawed")
        if self._forecast.shares_passes:
            raise LookupError("the pass goes through another sharded model")

    def _finish_attempt(self, own: set[Shard]) -> bool:
        """False on all ranks if any has withdrawn. Only the exchange crosses the slow link."""
        attempt, mesh = self._open_attempt(), self._mesh
        attempt.send(own) if own == self._forecast.used else attempt.give_up()
        work, error, finite = attempt.work, None, False
        # A replica withdraws from the exchanges of all its shards, so that every rank hears of it.
        (withdraws,) = mesh.any([attempt.given_up or not work or work.attempt.ended], None, False)
        if withdraws or work is None:
            attempt.withdraw()
        else:
            try:
                finite = self.loop.wait(work, _SPOILED * self._is_spoiled()) is Outcome.FINITE
            except Exception as failure:
                error = failure
            if not work.attempt.any_withdrawn:
                spoiled = any(flags & _SPOILED for flags in work.attempt.flags)
                self._conclude(work, own, finite, spoiled, error, across=False)
                return True
            attempt.give_up()
        self._forecast.miss()
        return False

    def _check(self, has_gradients: bool) -> None:
        loop = self.loop
        loop.parameters[:] = [s.parameter for s in self._shards]  # Loading may have replaced them.
        if has_gradients:  # `autograd.grad` leaves none.
            self._model.check_hooks()
            if rules.moves_every_weight(self._runtime.options) and loop.updates.keeps_means():
                raise ValueError(rules.ACCUMULATION_REFUSAL)

    def _is_spoiled(self) -> bool:
        return self._overflowed and not all(map(_has_finite_gradient, self._catalogue.shards))

    def _average(self, own: set[Shard]) -> None:
        """`own` has the shards that this rank has gradients for."""
        loop, shards, spoiled, error = self.loop, list(self._catalogue.shards), False, None
        try:
            self._check(bool(own))
            spoiled = self._is_spoiled()
        except Exception as refusal:
            error = refusal
        # Replicas may have used different weights, and must still send the same tensors.
        flags = [[s in own, s not in own, s.parameter.requires_grad] for s in shards]
        found = self._mesh.any(list(itertools.chain(*flags)), error)
        used, unused, thawed = (set(itertools.compress(shards, found[n::3])) for n in range(3))
        if not used:
            self._forecast.learn(used, alike=True)
            return
        trained = used | thawed
        context, gradients = self._prepare(trained, used)

        work, finite = None, False
        try:
            work = loop.start(context)
            work.add(range(len(gradients)), gradients)
            finite = loop.wait(work) is Outcome.FINITE
        except Exception as failure:
            error = failure
        settled = self._conclude(work, used, finite, spoiled, error, across=True)
        self._forecast.learn(used, used.isdisjoint(unused), settled)

    def _conclude(
        self,
        work: TensorWork | None,
        used: set[Shard],
        finite: bool,
        spoiled: bool,
        error: Exception | None,
        across: bool,
    ) -> bool:
        """Deliver the means or raise, as the other ranks do. Say if all are settled."""
        settled = work and work.exchange.settled and not self._forecast.shares_passes
        flags = [spoiled or not finite, not settled]
        try:
            self._overflowed, unsettled = self._mesh.any(flags, error, across)
        except Exception:
            if work:
                work.attempt.abort()
            raise
        assert work is not None
        self._deliver(work, used, finite)
        return not unsettled

    def _deliver(self, work: TensorWork, used: set[Shard], finite: bool) -> None:
        if idle := [work.exchange.specs[index].key for index in work.context.frozen]:
            self._runtime.ledger.count_idle(idle)  # FSDP itself would have sent nothing for these.
        for shard in used:
            assert shard.pending is not None
            if finite and self._overflowed:  # Another shard is not finite, so all ranks must skip.
                gradient = local(shard.pending)
                gradient[(slice(1),) * gradient.ndim] = math.inf
            shard.deliver()
        means, norm = work.tensors(), None
        for index, shard in enumerate(self._shards):
            if shard in used and shard.parameter.grad is not None:
                means[index] = shard.parameter.grad
        if work.exchange.sends_late:
            norm = self._mesh.norm(work.attempt.norm)
        self.loop.deliver(work, not self._overflowed, means=means, norm=norm)

    def _prepare(
        self, trained: set[Shard], used: set[Shard]
    ) -> tuple[StepContext, list[torch.Tensor]]:
        """The mesh must hear of a failure here, or its other ranks would send to one that has left.

        A weight joins the exchange once it is thawed, so frozen ones cost nothing until then.
        """
        runtime, mesh, loop = self._runtime, self._mesh, self.loop
        wanted = trained.union(self._shards if loop.exchange else ())
        if loop.exchange is None or len(wanted) > len(self._shards):
            self._shards = shards = [shard for shard in self._catalogue.shards if shard in wanted][
                ::-1
            ]
            try:
                with mesh.together():
                    runtime.declare(specs := list(map(self._catalogue.describe, shards)))
                    kernels = back_ends.choose(runtime, {s.parameter.device for s in shards})
                with mesh.together():
                    loop.connect([s.parameter for s in shards], specs, mesh.replicas, kernels)
            except BaseException:
                loop.exchange = None
                raise
            mesh.note_layout(runtime.ledger)
        with mesh.together():
            assert loop.exchange is not None
            loop.updates.before_addition()
            context = loop.context([i for i, s in enumerate(self._shards) if s not in used])
            loop.exchange.prepare(context)
            gradients = [self._offer(shard, shard in used) for shard in self._shards]
        return context, gradients

    def _offer(self, shard: Shard, used: bool) -> torch.Tensor:
        """This replica's gradient, which is zero for a weight that it has not used."""
        return shard.offer(self._mesh.replicas.size) if used else local(shard.zeros())


def _has_finite_gradient(shard: Shard) -> bool:
    gradient = shard.parameter.grad
    return gradient is None or bool(local(gradient).isfinite().all())
