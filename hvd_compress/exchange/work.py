"""The handle of one step: `add` the tensors, `wait`, and then `commit` or `abort`.

Only `wait` and `drain` wait for other ranks. On a device, it only queues kernels until the end of
`wait`, where it waits once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..kernels import Array, Finite, Kernels
from ..policies import clipping
from ..policies.frozen import FrozenWeights
from ..reducers import Mean, StepNotes
from ..state import Habits
from ..transport import signals
from ..transport.group import Rounds
from ..transport.scheduler import Scheduler
from .consensus import CLIENT_FLAG, DETACHED, FAILED, WITHDRAWN, WOKEN, Answer, Consensus
from .context import Outcome
from .meter import Meter
from .pipeline import Pipeline
from .runtime import Runtime


@dataclasses.dataclass
class History:
    """What an exchange learns from one step for the next."""

    frozen: FrozenWeights
    #: True if the last step changed the weights or the decay state.
    binding: bool = True
    #: Whether a rank has asked for a new exchange.
    retired: bool = False


class Work:
    """It alone holds what is in flight, and it ends once.

    Without an `answer` there is no roll call, since the client has just made one.
    """

    def __init__(
        self,
        runtime: Runtime,
        pipeline: Pipeline,
        history: History,
        meter: Meter,
        answer: Answer | None,
        revocable: bool,
    ) -> None:
        self._runtime, self._history, self._revocable = runtime, history, revocable
        self.pipeline, self.meter = pipeline, meter
        self._arenas, self._group = pipeline.arenas, pipeline.group
        self._notes = StepNotes(errors={} if meter.samples_error else None)
        coding = functools.partial(_coding, pipeline.kernels)
        self._scheduler = Scheduler(pipeline.collectives, pipeline.turns, coding)
        options = runtime.options
        self._consensus = Consensus(pipeline, bool(options.mu or options.weight_decay))
        self._added = [False] * len(pipeline.specs)
        #: How many tensors each bucket still lacks.
        self.missing = list(pipeline.tensor_counts)
        #: The numbers of the buckets that were encoded, in that order.
        self.encoded: list[int] = []
        #: The vote's flags that depend on values, which may be on a device.
        self._conditions: dict[int, Finite] = {}
        #: What this step has shown: which weights are still silent, and a sample of the squares.
        self._silent: np.ndarray | None = None
        self._squares: np.ndarray | None = None
        self._closed = self._received = self._decayed = self._committed = False
        self.outcome: Outcome | None = None
        self.ended = self.withdrawn = False
        #: After `wait`, the flags that each rank gave it.
        self.flags: list[int] = []
        #: Set before `commit`, the tensors whose means the client could not deliver. Those that it
        #: wants back in a later step are in `postponing`, with None for the ones it has now taken.
        self.undelivered: set[int] = set()
        self.postponing: dict[int, Array | None] = {}
        runtime.open_work.append(self)
        with self._sending():
            self._scheduler.open(
                self._call_roll(answer) if answer else None, pipeline.plan.codec.name
            )

    @property
    def broken(self) -> bool:
        """Whether the group failed within this step."""
        return self._scheduler.broken

    @property
    def owes_messages(self) -> bool:
        """Whether `drain` has anything to send."""
        return not (self._received or self.broken)

    @property
    def any_withdrawn(self) -> bool:
        """After `wait`, whether any rank has withdrawn, whatever else has ended the step."""
        votes = self._consensus.votes
        return votes is not None and bool((votes & WITHDRAWN).any())

    @property
    def habits(self) -> Habits:
        return self._arenas.habits

    @property
    def postponed(self) -> dict[int, Array]:
        """Means of earlier steps that are still due, by index, without the loss scale."""
        return self._arenas.postponed()

    @property
    def loss_scale(self) -> float:
        """That of this step, until the exchange starts another."""
        return self._arenas.tensors.loss_scale

    @property
    def norm(self) -> float:
        """After `wait`, the mean of the ranks' own norms, without the loss scale. 0 is unknown."""
        norm = min(self._consensus.norm, 2.0**64)  # Beyond that, its square has overflowed.
        return norm / self.loss_scale

    def add(
        self,
        indices: Sequence[int],
        tensors: Sequence[Array],
        means: Sequence[Array] | None = None,
        checksums: Array | None = None,
    ) -> None:
        """Take contiguous tensors, and encode and send each bucket that they complete.

        The means take the place of the tensors that were given last, unless `means` is given.
        The encoder adds each piece's checksum to `checksums`, in the same pass.
        """
        pipeline, scheduler, table = self.pipeline, self._scheduler, self._arenas.tensors
        with self._sending():
            table.bind("gradient", indices, tensors)
            if means is not None:
                table.bind("mean", indices, means)
            added, missing, complete = self._added, self.missing, []
            for index in indices:
                if not added[index]:
                    added[index] = True
                    for number in pipeline.buckets_of[index]:
                        missing[number] -= 1
                        if not missing[number]:
                            complete += [number]
            for number in sorted(complete):
                self.encoded.append(number)
                pipeline.bind_checksums(number, checksums)
                rounds = pipeline.reducers[number].reduce(self._notes)
                scheduler.add(number + 1, pipeline.routes.route(rounds))
        if isinstance(failure := scheduler.failure, (KeyboardInterrupt, SystemExit)):
            # The user must see this now. If they go on, the step is made again or fails on all.
            scheduler.failure, self.withdrawn = None, True
            raise failure

    def checksum(self, buckets: Sequence[int], checksums: Array) -> None:
        """Add the checksums of these buckets' pieces, as their tensors are now."""
        tensors = self._arenas.tensors
        with self._sending():
            for number in buckets:
                squares, tensors.squares = tensors.squares, None  # The encoder has added those.
                try:
                    self.pipeline.kernels.checksum(self.pipeline.bind_checksums(number, checksums))
                finally:
                    tensors.squares = squares
                self._scheduler.advance()

    def withdraw(self, condition: Array | None = None) -> None:
        """Take back what this rank has sent: at any rate, or if a flag of the back end's holds."""
        if condition is None:
            self.withdrawn = True
        else:
            self._conditions[WITHDRAWN] = condition

    def decay(
        self, indices: Sequence[int], weights: Sequence[Array], rates: Sequence[float]
    ) -> None:
        """Add weight decay to these tensors' means. Call it before `wait`."""
        self._arenas.bind_decay(indices, weights, rates)

    def close(self, flags: int = 0, detached: bool = False) -> None:
        """After the last `add`: let the vote carry `flags` to all ranks. It does not wait.

        A `detached` client may wait at another place among its own collectives than other ranks
        do. Then `wait` cannot start one, and so leaves the noise on the silent weights.
        """
        if not self._closed:
            self._closed, scheduler = True, self._scheduler
            self._conditions[DETACHED] = detached

            def own() -> int:
                unsound = WITHDRAWN * (self.withdrawn or self.ended)
                return unsound | FAILED * bool(scheduler.failure) | CLIENT_FLAG * flags

            vote = self._consensus.vote(own, self._conditions, self._revocable)
            with self._sending():
                if not (detached or self.ended or any(self.missing)):
                    self._conditions[WOKEN] = self.pipeline.silence.find_woken()
                scheduler.add_missing(self._buckets())
                scheduler.add(self._buckets().stop, vote)

    def wait(self, flags: int = 0) -> Outcome:
        """`close`, and wait for every mean. If one rank fails, all raise."""
        if self.ended:
            self.drain()
            raise RuntimeError("the compressor's state was replaced while this mean was in flight")
        assert not any(self.missing)
        try:
            with signals.deferred(), np.errstate(all="ignore"):
                self.close(flags)
                with self.meter.timing():
                    outcome = self._conclude(self._receive())
                    # A loop that clips by value will apply means that are only infinite.
                    mendable = outcome is Outcome.NOT_FINITE and self._consensus.norm == math.inf
                    if outcome is Outcome.FINITE or mendable:
                        self._learn()
                if mendable:
                    clipping.confine_infinity(self._arenas.tensors.arrays["mean"])
                seconds = self._scheduler.wait_seconds, self._scheduler.thread_seconds
                self.meter.record(outcome, *seconds, self._notes.errors)
                self.outcome = outcome
        finally:
            self._arenas.tensors.unbind("gradient", "mean")
            self._group.release()
            if self.outcome is not Outcome.FINITE:
                self.abort()
        return outcome

    def commit(
        self, tentative: bool = False, share: float = 1.0, dropped: Collection[int] = ()
    ) -> None:
        """Let the new state count, for all but the `dropped` tensors.

        The client has applied this `share` of the means. If that is `tentative`, they have changed
        nothing yet. Then other ranks may abort instead, and the next roll call reconciles them.
        """
        if not self.ended:
            assert self.outcome is Outcome.FINITE
            arenas = self._arenas
            kept = {index for index, mean in self.postponing.items() if mean is not None}
            if dropped := self.undelivered.union(dropped) - kept:
                self._undo(dropped)
                arenas.freeze(list(dropped))
            arenas.postpone({i: mean for i, mean in self.postponing.items() if i not in dropped})
            arenas.commit(self._notes.factors, self._group.rank, self._group.size)
            if self._silent is not None or self._squares is not None:
                with self._runtime.ledger.coding():
                    self.pipeline.silence.commit(self._silent)
                    self.pipeline.scales.commit(self._squares)
                    arenas.learnt_digest()  # The next backward pass need not wait for this.
            if (factor := clipping.follow(arenas.habits, self.norm, share)) != 1:
                arenas.shrink(factor)
            self._committed = True
            self._end()
        if self._committed:
            self._history.binding = self._decayed or not tentative

    def abort(self) -> None:
        """Leave nothing of this step's tensors in the state. It sends and awaits nothing."""
        if not self.ended:
            with self._scheduler.lock:
                self._undo(self._encoded_tensors())
                self._scheduler.silence(self._buckets())
                self._end()

    def earlier_residuals(self) -> dict[int, Array]:
        """What `abort` would put in the residuals, by their ids. The step goes on."""
        return self._arenas.earlier_residuals(self._encoded_tensors())

    def forget(self) -> None:
        """Once it has ended: drop what earlier gradients have left in the state."""
        self._arenas.forget()

    def reject(self) -> None:
        """Abort, since the client has found values outside this exchange that are not finite."""
        if self.outcome is Outcome.FINITE:
            self.outcome = Outcome.NOT_FINITE
            self._runtime.ledger.skipped_steps += 1
            self.abort()

    def drain(self) -> None:
        """Abort, and send the messages that the other ranks still expect, marked as withdrawn."""
        self.abort()
        if self.owes_messages:
            self.withdrawn = True
            try:
                with signals.deferred():
                    self.close()
                    self._receive()
            finally:
                self._group.release()

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """A signal's handler could leave a collective half started, so it runs afterwards."""
        lock, coding = self._scheduler.lock, _coding(self.pipeline.kernels)
        with signals.deferred(), lock, self.meter.timing(), self._group.aside(), coding:
            yield

    def _buckets(self) -> range:
        """The buckets' numbers in the scheduler."""
        return range(1, 1 + len(self.pipeline.reducers))

    def _encoded_tensors(self) -> set[int]:
        tables = (self.pipeline.reducers[number].bucket.table for number in self.encoded)
        return {index for table in tables for index in table.indices}

    def _undo(self, indices: Collection[int]) -> None:
        kernels, tensors = self.pipeline.kernels, self._arenas.tensors
        kernels.follow()
        self._arenas.discard(indices)
        if self._decayed:
            tensors.unbind("decay", indices=list(set(range(len(tensors.sizes))) - set(indices)))
            kernels.advance_decay(self.pipeline.whole, undo=True)

    def _end(self) -> None:
        self.ended, self._notes, self.postponing = True, StepNotes(), {}
        self._silent = self._squares = None
        self._arenas.tensors.unbind("gradient", "mean", "weight", "decay")
        self._runtime.open_work.remove(self)

    def _call_roll(self, answer: Answer) -> Rounds[None]:
        """Horovod would hang in the buckets of ranks that differ, so they wait for the answers."""
        self._scheduler.held = not (self._group.ordered or self._group.names_peers)
        yield from self._consensus.call_roll(answer)
        self._scheduler.held = self._scheduler.held and bool(self._consensus.objection)

    def _receive(self) -> bool:
        """Run all rounds to their ends, and say whether the means are finite."""
        scheduler, consensus = self._scheduler, self._consensus
        finite: Finite = True
        means: list[Mean] = []
        self.pipeline.kernels.follow()
        for mean in scheduler.results():
            means += [mean] if mean else []
            if consensus.unmatched:
                scheduler.abandon()
            if self.ended or consensus.forbids_means:
                means.clear()
            while means and (consensus.voted or not self._revocable):
                finite = self._write(means.pop(0)) & finite
        self._received = True
        with scheduler.waiting():
            known = consensus.read(finite)
        self._meet_objection()
        return known

    def _write(self, mean: Mean) -> Finite:
        with self._scheduler.lock:
            self._scheduler.advance()  # The network works on later rounds while this is decoded.
            self._arenas.tensors.veto = self._consensus.veto
            try:
                self.pipeline.kernels.follow()
                return mean()
            except Exception as error:  # The remaining messages must still be sent and received.
                self._scheduler.failure = self._scheduler.failure or error
                return False
            finally:
                self._arenas.tensors.veto = None

    def _learn(self) -> None:
        """Take the noise off the silent weights, and sample what is left for the scales."""
        pipeline, votes, waiting = self.pipeline, self._consensus.votes, self._scheduler.waiting
        assert votes is not None
        if not (votes & DETACHED).any():
            if (votes & WOKEN).any():
                with waiting():
                    self._silent = pipeline.silence.agree(pipeline.ranks, self._runtime.ledger)
            pipeline.silence.zero_means(self._silent)
        if (sample := pipeline.scales.sample()) is not None:
            with waiting():
                self._squares = pipeline.kernels.fetch(True, sample)[1][0].view(np.float32)

    def _meet_objection(self) -> None:
        """Do what lets the next roll call pass. A rank that only drains this step must too."""
        objection = self._consensus.objection
        if objection is Outcome.RECOUNTED:
            self._arenas.postpone(dict.fromkeys(self.postponed))  # They must be equal on all ranks.
            if self._consensus.learnt_differ:
                self._arenas.unlearn()
            if self._consensus.behind:
                self._arenas.count_step()
        elif self._consensus.frozen_differ:
            self._history.frozen.agree(self.pipeline.ranks)
        elif objection is Outcome.RENEW:
            self._history.retired = True

    def _conclude(self, finite: bool) -> Outcome:
        consensus, failure, me = self._consensus, self._scheduler.failure, self._group.rank
        if (votes := consensus.votes) is not None:
            self.withdrawn = bool(votes[me] & WITHDRAWN)
        if isinstance(consensus.objection, Exception):
            raise consensus.objection
        if consensus.objection:
            return consensus.objection
        # A failure that came after the vote is raised too, unless the step is made again.
        if failure and (not consensus.forbids_means or (votes is not None and votes[me] & FAILED)):
            raise failure
        assert votes is not None
        failed = np.flatnonzero(votes & (FAILED if self._revocable else FAILED | WITHDRAWN))
        if len(failed):
            raise RuntimeError(
                f"rank {failed[0]} failed within this step, so every rank has dropped it. See that "
                "rank's error."
            )
        if self.any_withdrawn:
            return Outcome.WITHDRAWN
        self.flags, self._history.binding = (votes // CLIENT_FLAG).tolist(), False
        if finite and self._arenas.tensors.rows["decay"].any():
            self.pipeline.kernels.advance_decay(self.pipeline.whole)
            self._decayed = True
        return Outcome.FINITE if finite else Outcome.NOT_FINITE


def abstain(pipeline: Pipeline) -> None:
    """Send all messages of a step, marked as withdrawn, without looking at the state."""
    coding = functools.partial(_coding, pipeline.kernels)
    scheduler = Scheduler(pipeline.collectives, pipeline.turns, coding)
    consensus, vote = Consensus(pipeline, strict=False), len(pipeline.collectives) - 1
    with signals.deferred():
        with scheduler.lock, coding():
            scheduler.open(consensus.call_roll(Answer(abstains=True)), pipeline.plan.codec.name)
            scheduler.add_missing(range(1, vote))
            scheduler.add(vote, consensus.vote(lambda: WITHDRAWN, {}, revocable=False))
        list(scheduler.results())


@contextlib.contextmanager
def _coding(kernels: Kernels) -> Iterator[None]:
    """For whichever thread runs a reducer. Values that are not finite are passed on in silence."""
    kernels.follow()
    with np.errstate(all="ignore"):
        yield
