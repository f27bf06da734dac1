"""The engine lasts as long as a list of tensors does, and begins each of their steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..codecs import EXACT, AutoCodec
from ..kernels import Kernels
from ..plan import parts
from ..plan.buckets import make_plan
from ..plan.exact import exact_reasons
from ..plan.traffic import link_sharers
from ..policies import noise
from ..policies.auto import Tuner
from ..state import Arenas, TensorSpec
from ..stats import ALONE
from ..transport import link
from ..transport.group import Group, Solo
from ..transport.topology import Topology, arrange
from . import handshake
from .pipeline import Pipeline
from .runtime import Runtime
from .work import Step


class Engine:
    """Reduces one list of gradients. Making it is collective: it runs the handshake.

    List the tensors in the order that their gradients are expected. Rank 0's order sets the
    buckets, and gradients may come in any order.
    """

    _serial = 0  # Numbers the names of collectives, so that engines may be in flight together.

    def __init__(
        self,
        runtime: Runtime,
        specs: Sequence[TensorSpec],
        group: Group,
        kernels: Kernels | None = None,
        summed: bool = False,
    ) -> None:
        runtime.declare(specs)
        runtime.store.settle()
        self.kernels = kernels or runtime.host_kernels(group)
        setting = {"op": "Sum" if summed else "Average", "the back end": self.kernels.place}
        self._reasons = reasons = exact_reasons(specs, runtime.options, runtime.codec)
        try:
            agreed = handshake.agree(runtime, specs, reasons, group, setting, Engine._serial)
            if group.has_link and group.size > 1 and not runtime.ledger.ring_speed:
                dense_bytes = sum(spec.nbytes for spec in specs)
                runtime.ledger.ring_speed = link.measure(group, self.kernels, dense_bytes)
        finally:
            group.release()
        keys, serial, hosts = agreed
        Engine._serial = serial + 1
        self.specs, self.group, self.name = specs, group, f"hvd_compress.{serial}"
        indices = {spec.key: index for index, spec in enumerate(specs)}
        self._runtime, self._order = runtime, [indices[key] for key in keys]
        self._topology = self._arrange(hosts)
        levels = self._topology.levels
        self._arenas = Arenas(runtime.store, specs, self.kernels, runtime.options.momentum, levels)
        gain = levels.gain(group.size) if levels else 1
        self._arenas.tensors.factor = gain * (group.size if summed else 1)
        if runtime.options.ef and runtime.options.drop_spikes and group.size > 1:
            self._arenas.tensors.peak = self.kernels.zeros(1)
        self._pipeline: Pipeline | None = None
        self._tuner: Tuner | None = None
        self._step: Step | None = None
        if group.size == 1:
            runtime.ledger.notes["ranks"] = ALONE
        else:
            runtime.ledger.notes.pop("ranks", None)
        if group.rank == 0:
            runtime.check_exclusions()

    @property
    def usable(self) -> bool:
        """An engine whose group has failed or changed must be replaced."""
        return not (self.group.expired() or (self._step is not None and self._step.broken))

    @property
    def busy(self) -> bool:
        """Whether `begin` would wait for other ranks, to drain a step that was cut short."""
        return self._step is not None and self._step.owes_messages

    @property
    def tuning(self) -> bool:
        """Whether `Auto` is still timing its codecs."""
        return self._tuner is not None and "choice" not in self._tuner.decision

    def progress(self) -> tuple[int, bool]:
        """The finite steps so far, and whether the state is this rank's own."""
        return self._arenas.progress(self.group.rank, self.group.size)

    def noise(self, exchanges: int = 1) -> tuple[list[int], float]:
        """The tensors that the last step coded, and the swell in a sum of this many such means."""
        assert self._pipeline is not None
        plan = self._pipeline.plan
        coded = [index for index, reason in enumerate(plan.reasons) if not reason]
        return coded, noise.swell_of(plan, bool(self._runtime.options.ef), exchanges)

    def abort_step(self) -> None:
        if self._step is not None:
            self._step.abort()

    def close_step(self) -> None:
        self._end_step()
        self._step = None

    def _end_step(self) -> None:
        """End the last step, and send what it still owes."""
        if self._step is not None:
            self._step.settle()
            self._step.drain()

    def prepare(self, scale: float = 1.0) -> Pipeline:
        """The part of `begin` that may fail on one rank alone. It starts no step."""
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be positive and finite, not {scale}")
        self._end_step()
        self.kernels.follow()
        return self._choose_pipeline(self.progress()[0])

    def begin(
        self,
        scale: float = 1.0,
        rates: Sequence[float] | None = None,
        speculative: bool = False,
        roll_call: bool = True,
        renew: bool = False,
        basis: int = 0,
    ) -> Step:
        """Start a step at this loss scale. Corrected feedback needs each tensor's learning rate.

        With `renew` the step only tells the other ranks that this one needs a new engine.
        `basis` is a digest of what the caller has taken from the gradients, to add to the means.
        """
        runtime, pipeline = self._runtime, self.prepare(scale)
        last, self._step = self._step, None
        bound = last is None or last.is_binding
        number, own_state = self.progress()
        corrected = runtime.options.ef == "corrected"
        amplify = not (corrected and runtime.optimizer_has_memory)
        units = self._arenas.open(number, scale, rates if corrected else None, amplify)
        self._step = step = Step(runtime, pipeline, self._tuner, units, speculative)
        step.call_roll(own_state, renew, basis, bound) if roll_call else step.skip_roll()
        return step

    def _arrange(self, hosts: Sequence[str]) -> Topology:
        runtime, options = self._runtime, self._runtime.options
        wanted, elastic = options.hierarchical, self.group.elastic
        if self.group.fast_group is not None and wanted:  # The front end has met the option.
            wanted = "auto"
        sizes = list(map(len, arrange(hosts, wanted, elastic).hosts))
        coded = [spec for spec, reason in zip(self.specs, self._reasons) if not reason]
        why_flat = parts.obstacle(runtime.codec, coded, sizes)
        if options.hierarchical == "auto":
            why_flat = why_flat or parts.drawback(runtime.codec, coded, sizes, options.bucket_bytes)
        topology = arrange(hosts, wanted, elastic, why_flat)
        runtime.ledger.note_layout(topology.note, link_sharers(topology, self.group.rank))
        return topology

    def _choose_pipeline(self, step: int) -> Pipeline:
        runtime, group, options = self._runtime, self.group, self._runtime.options
        codec, why = runtime.codec, None
        if isinstance(codec, AutoCodec) and self.specs:
            first = self.specs[self._order[0]].key
            decision = runtime.store.decisions.setdefault(first, {})
            if self._tuner is None or self._tuner.decision is not decision:
                self._tuner = Tuner(codec, decision, f"auto {first}")
            codec = self._tuner.codec
        if group.size == 1:
            codec, why = EXACT, "one rank"
        elif step < options.warmup_steps:
            codec, why = EXACT, "warm-up"
        pipeline = self._pipeline
        if pipeline is not None and pipeline.plan.codec is codec and self._arenas.is_bound():
            return pipeline
        if pipeline is None or pipeline.plan.codec is not codec:
            pipeline = self._pipeline = None  # Free its buffers first.
            place = group.rank, group.size, [why or reason for reason in self._reasons]
            plan = make_plan(self.specs, self._order, options, codec, *place, self._topology)
            wire = group if group.size > 1 else Solo()
            pipeline = Pipeline(plan, self.specs, wire, self.kernels, self._arenas, self.name)
            if group.rank == 0 and codec.name != EXACT.name:
                runtime.check_ratio(pipeline.account)
            runtime.note_rate(noise.rate_note(plan, bool(options.ef)))
        pipeline.fit_state(feedback=bool(options.ef) and codec.name != EXACT.name)
        self._pipeline = pipeline
        return pipeline
