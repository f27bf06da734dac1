"""One step: `submit` the gradients, `finish`, and then `commit` or `abort`.

A step's messages are framed by two of 16 bytes. The roll call opens it, and catches ranks whose
state has drifted or that have joined. The vote closes it: each rank says whether all that it sent
is sound, so that a failure on one rank ends the step alike on all.
"""

from __future__ import annotations

import enum
import time
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .. import signals
from ..groups import JOIN_REFUSAL, Collective, Rounds
from ..kernels import Array, Finite
from ..kernels.arrays import to_host
from ..reducers import Mean, StepNotes
from . import handshake
from .pipeline import Pipeline
from .runtime import Runtime
from .scheduler import Scheduler
from .tuner import Tuner

_ERROR_SAMPLE_STEPS = 64
# What a rank may answer to the roll call in place of its plan's mark. A joined rank gives 0.
_FOREIGN_STATE, _RENEW = -1, -2
# A vote's flags.
_FROM_BACKWARD, _WITHDRAWN, _FAILED, _SLOW_LINK = 1, 2, 4, 8


class Outcome(enum.Enum):
    """How `finish` ends, alike on all ranks. After any but the first, the step is aborted."""

    #: The means are in place.
    FINITE = enum.auto()
    #: The means are in place, and one of them is not finite.
    NOT_FINITE = enum.auto()
    #: A rank took back what it had sent early. The gradients are untouched: make another step.
    REDO = enum.auto()
    #: The ranks' `basis` differs. The gradients are untouched: make another step without one.
    UNEVEN = enum.auto()
    #: Only some ranks had counted the last step, which none applied. Now all do. The gradients
    #: are untouched: make another step.
    RECOUNTED = enum.auto()
    #: A rank has other tensors now. The gradients are untouched: make another engine.
    RENEW = enum.auto()

    @property
    def has_means(self) -> bool:
        """If not, no rank's gradients have changed, and all ranks try again."""
        return self in (Outcome.FINITE, Outcome.NOT_FINITE)


class Step:
    """It alone holds what is in flight, and it ends once.

    A `speculative` step takes gradients that may still change. It compares their checksums in the
    end, and writes no mean until every rank has found its own unchanged.
    """

    def __init__(
        self,
        runtime: Runtime,
        pipeline: Pipeline,
        tuner: Tuner | None,
        units: np.ndarray,
        speculative: bool,
    ) -> None:
        self._runtime, self._pipeline, self._tuner = runtime, pipeline, tuner
        self._units, self._speculative = units, speculative
        self._arenas, self._group = pipeline.arenas, pipeline.group
        sample = not pipeline.sampled or self._arenas.tensors.step % _ERROR_SAMPLE_STEPS == 0
        self._notes = StepNotes(errors={} if sample else None)
        exchanges = [
            [pipeline.roll_call],
            *(r.collectives for r in pipeline.reducers),
            [pipeline.vote],
        ]
        self._scheduler = Scheduler(exchanges, pipeline.group.ordered)
        self._ready = [False] * len(pipeline.specs)
        self._missing = list(pipeline.tensor_counts)
        #: The buckets that were encoded, each with its checksums if it may have changed since.
        self._encoded: dict[int, Array | None] = {}
        self._roll: Exception | Outcome | None = None
        self._coding = self._waiting = 0.0
        self._decayed = self._delivered = self._received = False
        self.ended = False
        #: Set to take back what this rank has sent.
        self.withdrawn = False
        #: Whether this rank's gradients, or after `finish` any rank's, came from a backward pass.
        self.from_backward = False
        #: Whether this rank, or after `finish` every rank, has found the link slow.
        self.slow_link = False
        #: Cleared once it is known that this rank has not updated its weights with the means.
        self.moved_weights = True
        #: Says after `finish` whether the means count, if someone needs the state before the end.
        self.judge: Callable[[], bool] = lambda: True
        runtime.store.open_steps.append(self)

    @property
    def broken(self) -> bool:
        """Whether the group failed within this step."""
        return self._scheduler.broken

    @property
    def owes_messages(self) -> bool:
        """Whether `drain` has anything to do."""
        return not (self._received or self.broken)

    @property
    def waited_long(self) -> bool:
        """Whether `finish` waited for more than half as long as the coding took."""
        return self._waiting > self._coding / 2

    @property
    def is_binding(self) -> bool:
        """Whether the step's fate shows in something that must be equal on all ranks."""
        return self.moved_weights or self._decayed

    def call_roll(self, own_state: bool, renew: bool, basis: int, bound: bool) -> None:
        """Where collectives have names, buckets wait until all ranks have answered alike.

        `bound` is the last step's `is_binding`.
        """
        mark = _RENEW if renew else self._pipeline.mark if own_state else _FOREIGN_STATE
        self._scheduler.held = not self._group.ordered
        self._scheduler.add(0, self._roll_call(mark, basis, bound))

    def skip_roll(self) -> None:
        """For a front end that has just made a roll call of its own."""
        self._scheduler.skip(0)

    def freeze(self, indices: Sequence[int]) -> None:
        """Leave these tensors' state as it is. Call it before they are submitted."""
        self._arenas.freeze(indices)

    def submit(
        self,
        indices: Sequence[int],
        gradients: Sequence[Array],
        means: Sequence[Array] | None = None,
        early: bool = False,
    ) -> None:
        """Take contiguous gradients, and encode and send each bucket that they complete.

        The means take the gradients' place unless `means` is given. A gradient that comes `early`
        must come once more, with all others, when it is final.
        """
        started, pipeline, tensors = time.perf_counter(), self._pipeline, self._arenas.tensors
        tensors.bind("gradient", indices, gradients)
        if means is not None:
            tensors.bind("mean", indices, means)
        ready, missing, complete = self._ready, self._missing, []
        for index in indices:
            if not ready[index]:
                ready[index] = True
                for number in pipeline.buckets_of[index]:
                    missing[number] -= 1
                    if not missing[number]:
                        complete += [number]
        with np.errstate(all="ignore"):  # Values that are not finite are passed on, not warned of.
            for number in sorted(complete):
                self._encode(number, early)
            self._scheduler.poll()
            if self._speculative and not early:
                self.withdrawn = self.withdrawn or not self._is_unchanged()
        self._coding += time.perf_counter() - started
        if isinstance(failure := self._scheduler.failure, (KeyboardInterrupt, SystemExit)):
            # The user must see this now. If they go on, the step is made again or fails on all.
            self._scheduler.failure, self.withdrawn = None, True
            raise failure

    def decay(
        self, indices: Sequence[int], weights: Sequence[Array], rates: Sequence[float]
    ) -> None:
        """Add weight decay to these tensors' means. Call it before `finish`."""
        self._arenas.bind_decay(indices, weights, rates)

    def finish(
        self, bypassed: Callable[[], bool] | None = None, facts: Mapping[str, object] | None = None
    ) -> Outcome:
        """Wait for every mean. If one rank fails, or their `facts` differ, all raise.

        `bypassed` is called once no message is in flight. It says, alike on all ranks, whether
        the gradients that went around the engine are finite.
        """
        started, ledger = time.perf_counter(), self._runtime.ledger
        assert not any(self._missing) and not self.ended
        try:
            with signals.deferred(), np.errstate(all="ignore"):
                outcome = self._conclude(bypassed, facts or {})
                self._coding += time.perf_counter() - started - self._waiting
                ledger.codec_seconds += self._coding
                ledger.wait_seconds += self._waiting
                if outcome.has_means:
                    ledger.count(self._pipeline.account, outcome is Outcome.FINITE)
                elif outcome is not Outcome.RENEW:
                    ledger.count_waste(self._pipeline.account)
                if self._tuner:
                    coded = (
                        outcome is Outcome.FINITE and self._pipeline.plan.codec is self._tuner.codec
                    )
                    self._tuner.lap(self._coding + self._waiting if coded else None, self._group)
                    ledger.notes[self._tuner.name] = self._tuner.note()
        finally:
            self._arenas.tensors.unbind("gradient", "mean")
            self._group.release()
            if not self._delivered:
                self.abort()
        return outcome

    def commit(self) -> None:
        """The means were applied, so the new state counts."""
        if not self.ended:
            assert self._delivered
            self._arenas.commit(
                self._units, self._notes.factors, self._group.rank, self._group.size
            )
            self._end()

    def abort(self) -> None:
        """Leave nothing of this step's gradients in the state. It sends and awaits nothing."""
        if not self.ended:
            reducers = self._pipeline.reducers
            self._arenas.discard(
                {i for n in self._encoded for i in reducers[n].bucket.table.indices}
            )
            if self._decayed:
                self._pipeline.kernels.advance_decay(self._pipeline.whole, undo=True)
            self._scheduler.silence(self._buckets())
            self._end()

    def settle(self) -> bool:
        """End the step if its means were delivered, and say whether the state is whole."""
        if self._delivered and not self.ended:
            self.commit() if self.judge() else self.abort()
        return self.ended or not self._encoded

    def drain(self) -> None:
        """Abort, and send the messages that the other ranks still expect, marked as withdrawn."""
        self.abort()
        if self.owes_messages:
            self.withdrawn = True
            try:
                with signals.deferred():
                    self._scheduler.add_missing(self._buckets())
                    self._receive(0)
            finally:
                self._group.release()

    def _buckets(self) -> range:
        """The buckets' numbers in the scheduler."""
        return range(1, 1 + len(self._pipeline.reducers))

    def _end(self) -> None:
        self.ended, self.judge = True, lambda: True
        self._notes = StepNotes()
        self._arenas.tensors.unbind("gradient", "mean", "weight", "decay")
        self._runtime.store.open_steps.remove(self)

    def _encode(self, number: int, early: bool) -> None:
        reducer = self._pipeline.reducers[number]
        table, kernels = reducer.bucket.table, self._pipeline.kernels
        self._encoded[number] = table.checksums = (
            kernels.zeros(len(table), "int64") if early else None
        )
        self._scheduler.add(number + 1, reducer.reduce(self._notes))
        self._scheduler.poll()

    def _is_unchanged(self) -> bool:
        kernels = self._pipeline.kernels
        same: Finite = True
        for number, before in reversed(self._encoded.items()):  # The last may still be in a cache.
            if before is not None:
                table = self._pipeline.reducers[number].bucket.table
                table.checksums = kernels.zeros(len(table), "int64")
                kernels.checksum(table)
                same = (table.checksums == before).all() & same
                self._scheduler.poll()
        return bool(same)

    def _roll_call(self, mark: int, basis: int, bound: bool) -> Rounds[None]:
        pair = np.array([mark, basis % (2**31 - 1)], np.int32).view(np.int64).item()
        counts, pairs = yield from _compare(
            self._pipeline.roll_call, 2 * self._arenas.tensors.step + bound, pair
        )
        steps, bindings = np.divmod(counts, 2)
        leeway = 0 if bindings.any() else 1
        marks, bases = pairs.copy().view(np.int32).reshape(-1, 2).T
        if not marks.all():
            self._roll = RuntimeError(JOIN_REFUSAL)
        elif _RENEW in marks:
            self._roll = Outcome.RENEW
        elif marks[0] < 0 or (marks != marks[0]).any() or np.ptp(steps) > leeway:
            self._roll = ValueError(
                f"ranks disagree on the compressor's state: they are at steps {steps.tolist()}, or "
                "one holds another's. If only some ranks have applied a step, their weights "
                f"differ: take or skip each step on all ranks. {handshake.STATE_DIFFERS}"
            )
        elif np.ptp(steps):
            self._arenas.recount(int(steps.max()))
            self._roll = Outcome.RECOUNTED
        elif (bases != bases[0]).any():
            self._roll = Outcome.UNEVEN
        self._scheduler.held = self._scheduler.held and bool(self._roll)

    def _receive(self, digest: int) -> tuple[Finite, np.ndarray | None]:
        """Run all exchanges to their ends. Give whether the means are finite, and the votes."""
        scheduler, vote = self._scheduler, self._buckets().stop
        finite: Finite = True
        votes = None
        means: list[Mean] = []
        while True:
            # Later rounds go first, so that the network works while earlier buckets are decoded.
            scheduler.poll()
            if scheduler.unstarted == 1 and not scheduler.held:
                flags = _FAILED * bool(scheduler.failure) | _WITHDRAWN * self.withdrawn
                flags |= _FROM_BACKWARD * self.from_backward | _SLOW_LINK * self.slow_link
                scheduler.add(vote, _compare(self._pipeline.vote, flags, digest))
                continue
            while scheduler.arrived:
                number, result = scheduler.arrived.popleft()
                if number == vote:
                    votes = result
                elif result:
                    means.append(result)
            if self.ended or self._roll or (votes is not None and not _is_sound(votes)):
                means.clear()
            if means and (votes is not None or not self._speculative):
                finite = self._write(means.pop(0)) & finite
            elif scheduler.in_flight:
                started = time.perf_counter()
                scheduler.wait()
                self._waiting += time.perf_counter() - started
            else:
                break
        self._received = True
        return finite, votes

    def _write(self, mean: Mean) -> Finite:
        try:
            return mean()
        except Exception as error:  # The remaining messages must still be sent and received.
            self._scheduler.failure = self._scheduler.failure or error
            return False

    def _conclude(
        self, bypassed: Callable[[], bool] | None, facts: Mapping[str, object]
    ) -> Outcome:
        finite, votes = self._receive(zlib.crc32(repr(facts).encode()))
        if isinstance(self._roll, Exception):
            raise self._roll
        if self._roll:
            return self._roll
        assert votes is not None
        flags, digests = votes
        if flags[self._group.rank] & _FAILED or (_is_sound(votes) and self._scheduler.failure):
            assert self._scheduler.failure is not None
            raise self._scheduler.failure
        failed = np.flatnonzero(flags & (_FAILED if self._speculative else _FAILED | _WITHDRAWN))
        if len(failed):
            raise RuntimeError(
                f"rank {failed[0]} failed within this step, so every rank has dropped it. See that "
                "rank's error."
            )
        if (flags & _WITHDRAWN).any():
            return Outcome.REDO
        if (digests != digests[0]).any():
            everyone = self._group.gather_json("hvd_compress.facts", facts)
            handshake.require_equal(everyone, "Run the same training loop on every rank.")
        self.from_backward = bool((flags & _FROM_BACKWARD).any())
        self.slow_link = bool((flags & _SLOW_LINK).all())
        if not ((bypassed is None or bypassed()) & bool(finite)):
            return Outcome.NOT_FINITE
        self._keep_errors()
        if self._arenas.tensors.rows["decay"].any():
            self._pipeline.kernels.advance_decay(self._pipeline.whole)
            self._decayed = True
        self._delivered = True
        return Outcome.FINITE

    def _keep_errors(self) -> None:
        if (errors := self._notes.errors) is not None:
            self._pipeline.sampled = True
            kept = self._runtime.ledger.errors
            for index, spec in enumerate(self._pipeline.specs):
                kept.pop(spec.key, None)
                if index in errors:
                    kept[spec.key] = errors[index]


def _compare(collective: Collective, *numbers: int) -> Rounds[np.ndarray]:
    """Gives a row for each of these numbers, with a column for each rank."""
    collective.data.view(np.int64)[:] = numbers
    return to_host((yield collective)).view(np.int64).reshape(-1, len(numbers)).T


def _is_sound(votes: np.ndarray) -> bool:
    flags, digests = votes
    return not ((flags & (_WITHDRAWN | _FAILED)).any() or (digests != digests[0]).any())
