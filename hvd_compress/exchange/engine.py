"""The step that every front end drives: `begin`, `submit` the gradients, `finish`."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..codecs import Codec
from ..feedback import Channel, TensorSpec
from ..kernels import Array, Finite, Kernels
from ..kernels.arrays import to_host
from ..stats import ALONE
from . import handshake
from .buckets import Site
from .lowrank import LowRankBucket
from .plan import EXACT, Plan
from .runtime import Runtime
from .scheduler import Rounds, Scheduler
from .transport import JOIN_REFUSAL, Collective, Solo, Transport
from .tuner import AutoCodec, Tuner

#: Gives tensor i's flat float32 weights and its decay coefficient, or None for no decay.
Decay = Callable[[int], "tuple[Array, float] | None"]

_ERROR_SAMPLE_STEPS = 64
_FLOAT16_OVERFLOW = 65520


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
        transport: Transport,
        kernels: Kernels | None = None,
        summed: bool = False,
    ) -> None:
        runtime.store.declare({spec.key: spec.shape for spec in specs})
        self.kernels = kernels or runtime.host_kernels(transport)
        setting = {"op": "Sum" if summed else "Average", "the back end": self.kernels.place}
        try:
            keys, serial = handshake.agree(runtime, specs, transport, setting, Engine._serial)
        finally:
            transport.rest()
        Engine._serial = serial + 1
        self.transport = transport
        #: Whether no step has messages in flight. An engine that was cut short must be replaced.
        self.settled = True
        self._runtime, self._summed, self.name = runtime, summed, f"hvd_compress.{serial}"
        self._wire = transport if transport.size > 1 else Solo()
        # Front ends number tensors as they listed them, and plans as rank 0 did.
        place = {key: index for index, key in enumerate(keys)}
        self._places = [place[spec.key] for spec in specs]
        self._specs = sorted(specs, key=lambda spec: place[spec.key])
        self._roll = Collective(
            "allgather", f"{self.name}.roll", np.zeros(16, np.uint8), roll_call=True
        )
        self._version = -1
        self._plan: Plan | None = None
        self._scheduler: Scheduler | None = None
        self._finished_at = time.perf_counter()
        if transport.size == 1:
            runtime.ledger.notes["ranks"] = ALONE
        else:
            runtime.ledger.notes.pop("ranks", None)

    def begin(self, scale: float = 1.0, rates: Sequence[float] | None = None) -> None:
        """Start a step at this loss scale. Corrected feedback needs each tensor's learning rate."""
        started = time.perf_counter()
        if not 0 < scale < math.inf:
            raise ValueError(f"the loss scale must be positive and finite, not {scale}")
        runtime, transport = self._runtime, self.transport
        if self._version != runtime.store.version:
            self._attach_state()
        states = [channel.state for channel in self._channels]
        self._step = max((state.step for state in states), default=0)
        plan = self._choose_plan()
        self._scale = scale
        self._rates = rates if runtime.options.ef == "corrected" else None
        self._missing = [len(bucket.segments) for bucket in plan.buckets]
        self._errors: dict[str, tuple[Array, Array]] | None = None
        if not self._sampled or self._step % _ERROR_SAMPLE_STEPS == 0:
            self._errors = {}
        self._scheduler = Scheduler(self._wire, [1, *(bucket.rounds for bucket in plan.buckets)])
        own = all(state.belongs_to(transport.rank, transport.size) for state in states)
        self.settled = False
        self._scheduler.add(0, self._roll_call(own, plan.codec))
        self._coding, self._waiting = time.perf_counter() - started, 0.0

    def submit(self, gradients: Iterable[tuple[int, Array, Array]]) -> None:
        """Encode gradients, and send each bucket that they complete.

        Each comes as its index, its flat float32 values, and an array that gets the mean by the
        end of the step. That may be the values' own.
        """
        started = time.perf_counter()
        with np.errstate(all="ignore"):  # Values that are not finite are passed on, not warned of.
            for index, x, out in gradients:
                self._encode(index, x, out)
        self._coding += time.perf_counter() - started

    def _encode(self, index: int, x: Array, out: Array) -> None:
        plan, scheduler, place = self._plan, self._scheduler, self._places[index]
        assert plan is not None and scheduler is not None
        channel = self._channels[place]
        channel.open(x, out, self._scale, self._rates[index] if self._rates else 1.0)
        for number, segment in plan.segments[place]:
            bucket = segment.bucket
            if self._errors is None or segment.ctx.offset or bucket.codec is EXACT:
                bucket.put(segment, self._step)
            elif squares := bucket.sample(segment, self._step):
                self._errors[channel.spec.key] = squares
            self._missing[number] -= 1
            if not self._missing[number]:
                scheduler.add(number + 1, bucket.exchange())
            if (self._follow_up or scheduler.held) and bucket.codec is plan.codec:
                scheduler.poll()

    def finish(
        self, decay: Decay | None = None, bypassed: Callable[[], bool] | None = None
    ) -> bool:
        """Wait for every mean, and say whether all are finite. If not, the state forgets the step.

        `bypassed` is called once no message is in flight. It says, alike on all ranks, whether
        the gradients that went around the engine are finite.
        """
        started = time.perf_counter()
        plan, transport, ledger = self._plan, self.transport, self._runtime.ledger
        assert plan is not None and not any(self._missing)
        try:
            with np.errstate(all="ignore"):
                finite = bool(self._finish_outputs(self._receive(plan)))
                finite = (bypassed is None or bypassed()) and finite
                if finite and decay:
                    self._add_decay(decay)
            for channel in self._channels:
                if finite:
                    channel.commit(self._step + 1, self._scale, transport.rank, transport.size)
                else:
                    channel.discard()
            if finite and self._errors is not None:
                self._record_errors(plan, self._errors)
            now = time.perf_counter()
            self._coding += now - started - self._waiting
            ledger.codec_seconds += self._coding
            ledger.wait_seconds += self._waiting
            ledger.count(plan.account, finite)
            if self._tuner and finite and plan.codec is not EXACT:
                self._tuner.observe(
                    now - self._finished_at, self._coding + self._waiting, transport
                )
                ledger.notes[f"auto {self._specs[0].key}"] = self._tuner.note()
        finally:
            self.abandon()
        self._finished_at = time.perf_counter()
        return finite

    def abandon(self) -> None:
        """Let go of the step in progress."""
        self._scheduler = None
        self.transport.rest()

    def _attach_state(self) -> None:
        runtime, store = self._runtime, self._runtime.store
        self._channels = [
            Channel(spec, store.tensors[spec.key], runtime.options, self.kernels)
            for spec in self._specs
        ]
        self._version, self._plan, self._tuner = store.version, None, None
        if isinstance(runtime.codec, AutoCodec) and self._specs:
            self._tuner = Tuner(runtime.codec, store.decisions.setdefault(self._specs[0].key, {}))

    def _choose_plan(self) -> Plan:
        runtime, transport = self._runtime, self.transport
        codec, why = self._tuner.codec if self._tuner else runtime.codec, ""
        if transport.size == 1:
            codec, why = EXACT, "one rank"
        elif self._step < runtime.options.warmup_steps:
            codec, why = EXACT, "warm-up"
        if self._plan is None or self._plan.codec is not codec:
            self._plan = None  # Free its buffers first.
            site = Site(self.kernels, self._channels, transport.rank, transport.size)
            self._plan = Plan(site, f"{self.name}.{codec.name}", runtime.options, codec, why)
            self._plan.account.overhead += len(self._roll.data) * (transport.size - 1)
            self._plan.account.messages += transport.size > 1
            self._follow_up = any(bucket.rounds > 1 for bucket in self._plan.buckets)
            self._sampled = False
            runtime.extras.pop("plan", None)
        # Engines of one compressor can share tensors, each with shards of its own.
        if runtime.extras.get("plan") is not self._plan.account:
            runtime.extras["plan"] = self._plan.account
            self._plan.take_over()
        return self._plan

    def _roll_call(self, own_state: bool, codec: Codec) -> Rounds:
        """Gives an error if ranks' state has drifted, as they would decode different means."""
        mark = zlib.crc32(repr(codec).encode()) + 1 if own_state else -1
        self._roll.data.view(np.int64)[:] = self._step, mark
        steps, marks = to_host((yield self._roll)).view(np.int64).reshape(-1, 2).T
        if not marks.all():
            return RuntimeError(JOIN_REFUSAL)
        if marks[0] < 0 or (marks != marks[0]).any() or (steps != steps[0]).any():
            return ValueError(
                f"ranks disagree on the compressor's state: they are at steps {steps.tolist()}, or "
                f"one holds another's. {handshake.STATE_DIFFERS}"
            )
        return None

    def _receive(self, plan: Plan) -> Finite:
        scheduler, finite = self._scheduler, True
        assert scheduler is not None
        for _ in range(len(plan.buckets) + 1):
            # Later rounds go first, so that the network works while earlier buckets are decoded.
            scheduler.poll()
            while not scheduler.arrived:
                started = time.perf_counter()
                self._wire.idle(list(scheduler.flying.values()))
                self._waiting += time.perf_counter() - started
                scheduler.poll()
            number, result = scheduler.arrived.popleft()
            if number:
                finite = plan.buckets[number - 1].decode(result) & finite
            elif result:
                raise result
        self.settled = True
        return finite

    def _finish_outputs(self, finite: Finite) -> Finite:
        for channel in self._channels:
            if self._summed:
                channel.out *= self.transport.size
            if channel.spec.dtype == "float16" and len(channel.out):
                finite = (abs(channel.out).max() < _FLOAT16_OVERFLOW) & finite
        return finite

    def _add_decay(self, decay: Decay) -> None:
        for index, place in enumerate(self._places):
            if found := decay(index):
                self._channels[place].decay(*found, self._scale)

    def _record_errors(self, plan: Plan, errors: dict[str, tuple[Array, Array]]) -> None:
        self._sampled = True
        for bucket in plan.buckets:
            if isinstance(bucket, LowRankBucket):
                errors.update(bucket.errors)
        ledger = self._runtime.ledger
        for spec in self._specs:
            ledger.errors.pop(spec.key, None)
        ledger.errors.update(errors)
