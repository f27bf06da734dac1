"""An exchange lasts as long as a list of tensors does, and starts each of their steps."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from ..codecs import EXACT, AutoCodec, CastCodec, Codec
from ..kernels import Kernels, Native, default_threads
from ..plan import parts
from ..plan.buckets import make_plan
from ..plan.exact import exact_reasons
from ..plan.traffic import link_sharers
from ..policies import noise, rules
from ..policies.auto import Tuner
from ..policies.frozen import FrozenWeights
from ..state import Arenas, Habits, TensorSpec
from ..stats import ALONE
from ..transport import link, signals
from ..transport.group import Group, Solo
from ..transport.topology import Topology, arrange
from . import handshake
from .consensus import Answer
from .context import StepContext
from .meter import Meter
from .pipeline import Pipeline
from .runtime import Runtime
from .work import History, Work, abstain


class Exchange:
    """Averages one list of tensors. Making it is collective: it runs the handshake.

    List the tensors in the order that they are expected. Rank 0's order sets the buckets, and
    tensors may come in any order.
    """

    _next_serial = 0  # Numbers the names of collectives, so that several may be in flight together.

    def __init__(
        self,
        runtime: Runtime,
        specs: Sequence[TensorSpec],
        group: Group,
        kernels: Kernels | None = None,
        summed: bool = False,
    ) -> None:
        runtime.declare(specs)
        options, ledger = runtime.options, runtime.ledger
        self.runtime, self.specs, self.group, self.summed = runtime, specs, group, summed
        self.kernels = kernels or Native(options.threads or default_threads(group.local_size))
        setting = {"op": "Sum" if summed else "Average", "the back end": self.kernels.place}
        self._reasons = reasons = exact_reasons(specs, options, runtime.codec)
        try:
            agreed = handshake.agree(runtime, specs, reasons, group, setting, Exchange._next_serial)
            order, self._serial, hosts = agreed
            Exchange._next_serial = self._serial + 1
            self._topology = self._arrange(hosts)
            size = sum(spec.nbytes for spec in specs)
            if group.has_link and group.size > 1 and link.is_due(ledger.link, size):
                ledger.link = link.measure(group, self.kernels, self._topology.hosts, size)
        finally:
            group.release()
        ledger.start_span()
        #: The index of each tensor, by its key.
        self.keys = {spec.key: index for index, spec in enumerate(specs)}
        self._has_copies = any(spec.copied for spec in specs)
        self._gain_weights = noise.gain_weights(specs, runtime.ledger.chooses)
        group.topology = self._topology
        self._order = [self.keys[key] for key in order]
        levels = self._topology.levels
        self._arenas = Arenas(runtime.store, specs, self.kernels, options.mu, levels)
        gain = levels.gain(group.size) if levels else 1
        self._arenas.tensors.factor = gain * (group.size if summed else 1)
        if options.ef or options.mu or not isinstance(runtime.codec, CastCodec):
            self._arenas.tensors.squares = self.kernels.zeros(1, "float64")
        self.frozen = FrozenWeights(list(self.keys))
        self._history = History(self.frozen)
        self._pipeline: Pipeline | None = None
        self._tuner: Tuner | None = None
        self._work: Work | None = None
        ledger.notes["ranks"] = ALONE * (group.size == 1)
        if ledger.queued and group.detour and group.size > 1:
            ledger.note_detour(group.detour)
        if group.rank == 0:
            runtime.check_exclusions()

    @property
    def usable(self) -> bool:
        """An exchange that was retired, or whose group has failed or changed, must be replaced."""
        broken = self._work is not None and self._work.broken
        return not (broken or self._history.retired or self.group.expired())

    @property
    def busy(self) -> bool:
        """Whether `start` would wait for other ranks, to drain a step that was cut short."""
        return self._work is not None and self._work.owes_messages

    @property
    def step(self) -> int:
        """How many finite means its tensors have had."""
        return self._arenas.progress(self.group.rank, self.group.size)[0]

    @property
    def tuning(self) -> bool:
        """Whether `Auto` is still timing its codecs."""
        return self._tuner is not None and "choice" not in self._tuner.decision

    @property
    def settled(self) -> bool:
        """Whether later steps will have the codec of the last one."""
        return not self.tuning and self._arenas.tensors.step >= self.runtime.options.warmup_steps

    def norm_inflation(self, steps: int = 1) -> list[float]:
        """How many times the noise raises each tensor's norm, in a sum of this many means."""
        assert self._pipeline is not None
        inflation, left = self._unmasked_inflation(steps), self._pipeline.silence.noise_left
        return noise.masked(inflation, left) if left else inflation

    def step_gain(self, indices: Sequence[int], steps: int = 1, exact: int = 0) -> float:
        """For an adaptive optimizer of these tensors, and of `exact` values that are sent apart."""
        if not (self.runtime.options.adam_correction and indices):
            return 1.0
        # Each shard has its own silent weights, and a tensor's copies must get the same rate.
        known = self._unmasked_inflation if self._has_copies else self.norm_inflation
        inflation = np.take(known(steps), indices)
        return noise.step_gain(inflation, self._gain_weights.take(indices), exact)

    @property
    def sends_late(self) -> bool:
        """Whether the last mean may hold much of earlier gradients, and so a larger norm."""
        delays = self._pipeline is not None and self._pipeline.plan.codec.traits.delays
        return delays and not rules.moves_every_weight(self.runtime.options)

    @property
    def habits(self) -> Habits:
        """Before a step has started, those that its tensors were stored with."""
        states = self.runtime.store.tensors
        return states[self.specs[0].key].habits if self.specs else Habits()

    def forget(self, keys: Sequence[str] = ()) -> None:
        """Between steps: drop what earlier gradients have left of these tensors, or of all."""
        self._arenas.forget(keys)

    def answer(self) -> Answer:
        """What this rank says of its state in a roll call."""
        step, own_state = self._arenas.progress(self.group.rank, self.group.size)
        if not own_state and self.group.elastic:  # A new handshake merges the ranks' states.
            return Answer()
        codec, _ = self._choose_codec(step)
        # The handshake has compared the options, so only warm-up and `Auto` can make codecs differ.
        label = self._tuner.label if self._tuner and codec is not EXACT else codec.name
        mark = zlib.crc32(label.encode()) % (2**16 - 1) + 1
        learnt = self._arenas.learnt_digest()
        return Answer(self._serial, mark if own_state else 0, step, learnt_digest=learnt)

    def drain(self) -> None:
        """Abort the last step unless it was committed, and send what it still owes."""
        if self._work is not None:
            self._work.drain()

    def prepare(self, context: StepContext) -> Pipeline:
        """The part of `start` that may fail on one rank alone."""
        if not 0 < context.loss_scale < math.inf:
            raise ValueError(
                f"the loss scale must be positive and finite, not {context.loss_scale}"
            )
        self.drain()
        self._work = None  # It would keep the buffers of a pipeline that is being replaced.
        self.kernels.follow()
        return self._choose_pipeline(self.step)

    def start(self, context: StepContext) -> Work:
        runtime, pipeline, answer = self.runtime, self.prepare(context), self.answer()
        corrected = runtime.options.ef == "corrected"
        amplify = not (corrected and runtime.optimizer_has_memory)
        digest = self.frozen.propose(context.frozen)
        rates = context.rates if corrected else None
        self._arenas.assume_scale(context.loss_scale if runtime.options.loss_scale is None else 1)
        self._arenas.open(answer.step, context.loss_scale, rates, amplify)
        self._arenas.freeze(self.frozen.resting)
        self._arenas.back_up(pipeline.plan.codec.traits.delays or runtime.saves_within_steps)
        answer = answer._replace(
            serial=None if self._history.retired else answer.serial,
            binding=self._history.binding,
            accumulated_digest=context.accumulated_digest,
            frozen_digest=digest,
        )
        roll = None if context.checked else answer
        meter = Meter(runtime.ledger, pipeline, self._tuner)
        with signals.deferred():  # A step that has sent anything must be found, to be drained.
            self._work = Work(runtime, pipeline, self._history, meter, roll, context.revocable)
        return self._work

    def abstain(self) -> None:
        """Make the other ranks' step end as withdrawn. This rank's last one may stay open.

        The codec must be `settled`, or whether that step counts could change the messages.
        """
        abstain(self._choose_pipeline(self.step))

    def retire(self) -> None:
        """Tell the other ranks, in their next step, that this one needs a new exchange."""
        self._history.retired = True
        self.start(StepContext()).drain()

    def _unmasked_inflation(self, steps: int) -> list[float]:
        assert self._pipeline is not None
        known, plan = self._pipeline.norm_inflation, self._pipeline.plan
        if steps not in known:
            inflation = noise.inflation_of(plan, bool(self.runtime.options.ef), steps)
            known[steps] = noise.in_norms(inflation, self.specs, plan)
        return known[steps]

    def _arrange(self, hosts: Sequence[str]) -> Topology:
        runtime, options = self.runtime, self.runtime.options
        wanted, elastic = options.hierarchical, self.group.elastic
        # FSDP has already applied `hierarchical` to its whole mesh.
        if self.group.fast_group is not None and wanted:
            wanted = "auto"
        sizes = list(map(len, arrange(hosts, wanted, elastic).hosts))
        coded = [spec for spec, reason in zip(self.specs, self._reasons) if not reason]
        why_flat = parts.obstacle(runtime.codec, coded, sizes)
        if options.hierarchical == "auto":
            why_flat = why_flat or parts.drawback(runtime.codec, coded, sizes, options.bucket_bytes)
        topology = arrange(hosts, wanted, elastic, why_flat)
        runtime.ledger.note_layout(topology.note, link_sharers(topology, self.group.rank))
        return topology

    def _choose_codec(self, step: int) -> tuple[Codec, str | None]:
        """With the reason, if all tensors are sent exactly."""
        runtime, codec = self.runtime, self.runtime.codec
        if isinstance(codec, AutoCodec) and self.specs:
            first = self.specs[self._order[0]].key
            decision = runtime.store.decisions.setdefault(first, {})
            if self._tuner is None or self._tuner.decision is not decision:
                self._tuner = Tuner(codec, decision, f"auto {first}")
            codec = self._tuner.codec
        if self.group.size == 1:
            return EXACT, "one rank"
        return (EXACT, "warm-up") if step < runtime.options.warmup_steps else (codec, None)

    def _choose_pipeline(self, step: int) -> Pipeline:
        runtime, group, options = self.runtime, self.group, self.runtime.options
        pipeline, (codec, why) = self._pipeline, self._choose_codec(step)
        if pipeline is not None and pipeline.plan.codec is codec and self._arenas.is_fitted():
            return pipeline
        if pipeline is None or pipeline.plan.codec is not codec:
            pipeline = self._pipeline = None  # Free its buffers first.
            place = group.rank, group.size, [why or reason for reason in self._reasons]
            how = self._topology, self.kernels.place != Native.place, self.summed
            plan = make_plan(self.specs, self._order, options, codec, *place, *how)
            wire, name = group if group.size > 1 else Solo(), f"hvd_compress.{self._serial}"
            pipeline = Pipeline(plan, self.specs, wire, self.kernels, self._arenas, name)
            if group.rank == 0 and codec.name != EXACT.name:
                runtime.check_ratio(pipeline.account.tensors)
            runtime.note_rate(noise.rate_note(plan, bool(options.ef)))
        runtime.adopt_state(self.keys, warn=group.rank == 0)
        pipeline.fit_state(
            bool(options.ef) and codec.name != EXACT.name, bool(options.weight_decay)
        )
        self._pipeline = pipeline
        return pipeline
