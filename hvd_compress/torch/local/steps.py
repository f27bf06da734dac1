"""When the hosts meet.

A host may skip an update that the others take, so steps are counted where dense training would
exchange gradients. Every rank passes there, and may wait there. But a meeting belongs after the
update, and a host that has skipped that may already be in a collective of the loop's own. So the
ranks vote: one that has updated for now, and after a while a timer on any other for later. Unless
all say now, they meet at the end of the next backward pass.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch.optim import Optimizer

from ...compressors import Compressor
from ...kernels.torch import is_capturing, refuse_capture
from ...transport import signals
from ...transport.ballots import Ballots, Count
from ..loops.optimizers import broadcasting_ranks, listen, trains_any, weights_of
from ..loops.samples import Sample, mark_of
from ..work import local
from .meeting import LATER, NOW, Meeting, Vote, read_votes
from .replica import Replica
from .shared import SharedWeights

#: How long a host may take over an update, beyond twice the time of its last one.
PATIENCE_SECONDS = 3.0
_serials = itertools.count()


class _Ballot:
    """Of the loop and the timer, the one that comes first casts this rank's vote."""

    def __init__(self, ballots: Ballots, patience: float = math.inf) -> None:
        self._ballots, self._lock = ballots, threading.Lock()
        self._count: Count | None = None
        self._timer = threading.Timer(patience, self._give_up)
        if patience < math.inf:
            self._timer.start()

    def count(self, vote: Vote) -> np.ndarray:
        self._timer.cancel()
        return self._cast(vote)()

    def _cast(self, vote: Vote) -> Count:
        with self._lock:
            self._count = self._count or self._ballots.cast(vote.pack())
            return self._count

    def _give_up(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # The job may have ended.
            self._cast(Vote(LATER))


class LocalSteps:
    """The front end averages gradients within the host, and then calls `after_backward`."""

    def __init__(
        self, compression: Compressor, replica: Replica, optimizers: Iterable[Optimizer], warn: bool
    ) -> None:
        self.compression, self._runtime = compression, compression._runtime
        self._replica, self._serial = replica, next(_serials)
        self._runtime.mark_of = mark_of
        self.shared = SharedWeights(self._runtime, replica)
        #: The steps so far, and those before the last meeting and before the next.
        self._step = self._met = self._due = 0
        self._ballot: _Ballot | None = None
        #: Whether each optimizer that has been seen trains this model.
        self._trains: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        #: The ids of the optimizers that have stepped in this step, and earlier in the round.
        self._stepped: set[int] = set()
        self._expected: set[int] = set()
        self._depth, self._backward_ended, self._update_seconds = 0, 0.0, 0.0
        for optimizer in optimizers:
            _refuse_searches(optimizer)
        listen(self)
        if warn:
            self._runtime.expect_compression()
            weakref.finalize(self._runtime, self._runtime.ledger.say_if_apart)

    def restart(self) -> None:
        """The compressor's state of these weights is gone."""
        self.shared.exchange = None
        self._runtime.meetings.pop(self._serial, None)

    def after_backward(self) -> None:
        refuse_capture()
        runtime, options = self._runtime, self._runtime.options
        if self._replica.group.size == 1:
            runtime.ledger.count_alone()
            return
        with signals.deferred():
            self._catch_up()
            if not self._step:
                self._take_over()
            self.shared.follow()
            assert self.shared.exchange is not None
            if self._step == self._met:
                warming = self.shared.exchange.step < options.warmup_steps
                self._due = self._step + (1 if warming else options.local_steps)
                self._expected = set()
            self._step += 1
            runtime.ledger.count_local_step(self.shared.account)
            runtime.ledger.unmet_steps[self._serial] = self._step - self._met
            runtime.meetings[self._serial] = self
            self._expected, self._stepped, self._depth = self._expected | self._stepped, set(), 0
            self._backward_ended = time.perf_counter()
            if self._step == self._due:
                patience = PATIENCE_SECONDS + 2 * self._update_seconds
                self._ballot = _Ballot(self.shared.hosts.ballots, patience)

    def meet(self) -> None:
        """On all ranks, after the same step."""
        with signals.deferred():
            self._catch_up()
            self._meet_now()

    def before_step(self, optimizer: Optimizer) -> None:
        if self._step and optimizer not in self._trains and not is_capturing():
            self._trains[optimizer] = self._examine(optimizer)
        if self._trains.get(optimizer) and not is_capturing():
            if not self._depth:
                self.shared.note_edits()
            self._depth += 1

    def gains(self, optimizer: Optimizer) -> list[float]:
        """The gradients hold no coding noise."""
        return [1.0] * len(optimizer.param_groups)

    def coding(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def after_step(self, optimizer: Optimizer) -> None:
        """An optimizer may step within another's step, and a model may have several."""
        if not self._trains.get(optimizer) or is_capturing():
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth:
            return
        self.shared.note_update()
        if id(optimizer) in self._stepped:
            return
        self._stepped.add(id(optimizer))
        self._update_seconds = time.perf_counter() - self._backward_ended
        if self._ballot and self._stepped >= self._expected:
            with signals.deferred():
                meeting, votes = self._new_meeting(), np.zeros((0, 0))
                # A host that skipped the job's last update may be gone. If not, this recurs.
                with contextlib.suppress(RuntimeError):
                    votes = self._vote(meeting)
                self._hold(meeting, votes)

    def _catch_up(self) -> None:
        """Other hosts may be waiting in a meeting whose update this one has skipped."""
        if self._step == self._due > self._met:
            self._meet_now()

    def _take_over(self) -> None:
        """An earlier wrapper or optimizer of these weights must end its round.

        The compressor then releases all models that are between rounds, until they train again.
        """
        own = set(map(id, self._replica.weights()))
        for serial, other in sorted(self._runtime.meetings.items()):
            assert isinstance(other, LocalSteps)
            other._catch_up()
            if other._step > other._met and own.intersection(map(id, other._replica.weights())):
                other._meet_now()
            if other._step == other._met:
                del self._runtime.meetings[serial]

    def _meet_now(self) -> None:
        meeting = self._new_meeting()
        while not self._hold(meeting, self._vote(meeting)):
            pass

    def _new_meeting(self) -> Meeting:
        return Meeting(
            self._runtime, self._replica, self.shared, self._step, self._step > self._met
        )

    def _vote(self, meeting: Meeting) -> np.ndarray:
        ballot, self._ballot = self._ballot or _Ballot(self.shared.hosts.ballots), None
        with (ledger := self._runtime.ledger).waiting():
            votes = ballot.count(meeting.vote)
        ledger.count_aside(8 * len(meeting.vote) * (len(votes) - 1), messages=1)
        return votes

    def _hold(self, meeting: Meeting, rows: np.ndarray) -> bool:
        """Say if all ranks were there."""
        votes = read_votes(rows)
        if {vote.when for vote in votes} != {NOW}:
            return False
        if not meeting.hold(votes):
            self._mend_optimizers()
        self._met = self._due = self._step
        self._runtime.ledger.unmet_steps.pop(self._serial, None)
        return True

    @torch.no_grad()
    def _mend_optimizers(self) -> None:
        """Or their state, and a gradient that awaits its update, would spoil the weights again."""
        held = [weight.grad for weight in self._replica.weights()]
        for optimizer in filter(self._trains.get, list(self._trains)):
            held += [value for state in optimizer.state.values() for value in state.values()]
        for value in held:
            if torch.is_tensor(value) and value.is_floating_point():
                (value._values() if value.is_sparse else local(value)).nan_to_num_(0, 0, 0)

    def _examine(self, optimizer: Optimizer) -> bool:
        """Refuse one that would undo the meetings, or say if it trains this model."""
        weights = self._replica.weights()
        if not trains_any(optimizer, weights):
            if Sample(weights).masters(list(weights_of(optimizer))):
                raise ValueError(
                    f"this {type(optimizer).__name__} updates master copies of the weights, which "
                    "would overwrite what the hosts share under local_steps. Keep the model in "
                    "float32, and use autocast or FSDP's mixed precision."
                )
            return False
        _refuse_searches(optimizer)
        if (ranks := broadcasting_ranks(optimizer)) > self.shared.hosts.inside.size:
            raise ValueError(
                f"ZeroRedundancyOptimizer broadcasts the weights among {ranks} ranks in each step. "
                "Under local_steps, give it a process_group of one host's ranks."
            )
        return True


def _refuse_searches(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "LBFGS would take a different number of backward passes on each host, so under "
            "local_steps they could not agree on when to meet. Leave local_steps out."
        )
