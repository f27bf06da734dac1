"""One step: `submit` the gradients, `finish`, and then `commit` or `abort`.

On a device, a step only queues work until the end of `finish`, where it waits once.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..kernels import Array, Finite
from ..policies.auto import Tuner
from ..reducers import Mean, StepNotes
from ..transport import signals
from ..transport.group import Rounds
from ..transport.scheduler import Scheduler
from . import handshake
from .consensus import FAILED, FOREIGN_STATE, FROM_BACKWARD, RENEW, SLOW_LINK, WITHDRAWN, Frame
from .outcome import Outcome
from .pipeline import Pipeline
from .runtime import Runtime

_ERROR_SAMPLE_STEPS = 64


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
        #: The buckets that were encoded, and whether each may have changed since.
        self._encoded: dict[int, bool] = {}
        #: Each piece's checksum when it was encoded early, and in a second row its final one.
        self._checksums: Array | None = None
        self._changed: Array | None = None
        self._frame = Frame(pipeline)
        self._seconds = 0.0  # spent in this step's calls, with the waits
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
        return self._scheduler.wait_seconds > self._seconds / 3

    @property
    def is_binding(self) -> bool:
        """Whether the step's fate shows in something that must be equal on all ranks."""
        return self.moved_weights or self._decayed

    def call_roll(self, own_state: bool, renew: bool, basis: int, bound: bool) -> None:
        """Where collectives have names, buckets wait until all ranks have answered alike.

        `bound` is the last step's `is_binding`.
        """
        mark = RENEW if renew else self._pipeline.mark if own_state else FOREIGN_STATE
        self._scheduler.held = not self._group.ordered
        started = time.perf_counter()
        self._scheduler.add(0, self._roll_call(mark, basis, bound))
        self._seconds += time.perf_counter() - started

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
        pipeline.kernels.follow()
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
            if self._speculative and not (early or self.withdrawn):
                self._compare_checksums()
        self._seconds += time.perf_counter() - started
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
                self._seconds += time.perf_counter() - started
                ledger.codec_seconds += self._seconds - self._scheduler.wait_seconds
                ledger.wait_seconds += self._scheduler.wait_seconds
                if outcome.has_means:
                    ledger.count(self._pipeline.account, outcome is Outcome.FINITE)
                elif outcome is not Outcome.RENEW:
                    ledger.count_waste(self._pipeline.account)
                if self._tuner:
                    coded = (
                        outcome is Outcome.FINITE and self._pipeline.plan.codec is self._tuner.codec
                    )
                    self._tuner.lap(self._seconds if coded else None, self._group)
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
            if self._frame.peak:
                self._runtime.ledger.spikes += self._arenas.drop_spike(self._frame.peak)
            self._arenas.commit(
                self._units, self._notes.factors, self._group.rank, self._group.size
            )
            self._end()

    def abort(self) -> None:
        """Leave nothing of this step's gradients in the state. It sends and awaits nothing."""
        if not self.ended:
            self._pipeline.kernels.follow()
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
        pipeline = self._pipeline
        reducer = pipeline.reducers[number]
        if early and self._checksums is None:
            count = pipeline.piece_spans[-1].stop
            self._checksums = pipeline.kernels.zeros(2 * count, "int64").reshape(2, count)
        self._encoded[number] = early
        reducer.bucket.table.checksums = self._checksums_of(number, 0) if early else None
        self._scheduler.add(number + 1, reducer.reduce(self._notes))
        self._scheduler.poll()

    def _checksums_of(self, number: int, reading: int) -> Array:
        assert self._checksums is not None
        return self._checksums[reading, self._pipeline.piece_spans[number]]

    def _compare_checksums(self) -> None:
        for number, early in reversed(self._encoded.items()):  # The last may still be in a cache.
            if early:
                table = self._pipeline.reducers[number].bucket.table
                table.checksums = self._checksums_of(number, 1)
                self._pipeline.kernels.checksum(table)
                self._encoded[number] = False
                self._scheduler.poll()
        if self._checksums is not None:
            self._changed = (self._checksums[0] != self._checksums[1]).any()

    def _roll_call(self, mark: int, basis: int, bound: bool) -> Rounds[None]:
        yield from self._frame.call_roll(mark, basis, bound)
        self._scheduler.held = self._scheduler.held and bool(self._frame.objection)

    def _receive(self, digest: int) -> bool:
        """Run all exchanges to their ends, and say whether the means are finite."""
        scheduler, frame = self._scheduler, self._frame
        self._pipeline.kernels.follow()
        finite: Finite = True
        means: list[Mean] = []
        while True:
            # Later rounds go first, so that the network works while earlier buckets are decoded.
            scheduler.poll()
            if scheduler.unstarted == 1 and not scheduler.held:
                flags = FAILED * bool(scheduler.failure) | WITHDRAWN * self.withdrawn
                flags |= FROM_BACKWARD * self.from_backward | SLOW_LINK * self.slow_link
                vote = frame.vote(flags, digest, self._changed, self._speculative)
                scheduler.add(self._buckets().stop, vote)
                continue
            while scheduler.arrived:
                if mean := scheduler.arrived.popleft():
                    means.append(mean)
            if self.ended or frame.forbids_means:
                means.clear()
            if means and (frame.voted or not self._speculative):
                finite = self._write(means.pop(0)) & finite
            elif scheduler.in_flight:
                scheduler.wait()
            else:
                break
        self._received = True
        with scheduler.waiting():
            return frame.read(finite)

    def _write(self, mean: Mean) -> Finite:
        self._arenas.tensors.veto = self._frame.veto
        try:
            return mean()
        except Exception as error:  # The remaining messages must still be sent and received.
            self._scheduler.failure = self._scheduler.failure or error
            return False
        finally:
            self._arenas.tensors.veto = None

    def _conclude(
        self, bypassed: Callable[[], bool] | None, facts: Mapping[str, object]
    ) -> Outcome:
        finite, frame = self._receive(zlib.crc32(repr(facts).encode())), self._frame
        if frame.votes is not None:
            self.withdrawn = bool(frame.votes[0, self._group.rank] & WITHDRAWN)
        if isinstance(frame.objection, Exception):
            raise frame.objection
        if frame.objection:
            return frame.objection
        failure = self._scheduler.failure
        if failure and not frame.forbids_means:  # The vote had been cast by then.
            raise failure
        assert frame.votes is not None
        flags, digests = frame.votes
        if failure and flags[self._group.rank] & FAILED:
            raise failure
        failed = np.flatnonzero(flags & (FAILED if self._speculative else FAILED | WITHDRAWN))
        if len(failed):
            raise RuntimeError(
                f"rank {failed[0]} failed within this step, so every rank has dropped it. See that "
                "rank's error."
            )
        if (flags & WITHDRAWN).any():
            return Outcome.REDO
        if (digests != digests[0]).any():
            everyone = self._group.gather_json("hvd_compress.facts", facts)
            handshake.require_equal(everyone, "Run the same training loop on every rank.")
        self.from_backward = bool((flags & FROM_BACKWARD).any())
        self.slow_link = bool((flags & SLOW_LINK).all())
        if not ((bypassed is None or bypassed()) and finite):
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
