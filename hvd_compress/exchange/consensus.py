"""The two messages of 16 bytes that frame a step.

The roll call opens it, and catches ranks whose state has drifted or that have joined. The vote
closes it: each rank says whether all that it sent is sound, so that a failure on one rank ends the
step alike on all.

Answers that arrive on a device are read only at the end of the step. Until then a flag there, the
veto, keeps the kernels from writing means that the answers rule out.
"""

from __future__ import annotations

import numpy as np

from ..kernels import Array, Finite
from ..transport.group import JOIN_REFUSAL, Collective, Rounds
from . import handshake
from .outcome import Outcome
from .pipeline import Pipeline

#: What a rank may answer to the roll call in place of its plan's mark. A joined rank gives 0.
FOREIGN_STATE, RENEW = -1, -2
#: A vote's flags.
FROM_BACKWARD, WITHDRAWN, FAILED, SLOW_LINK = 1, 2, 4, 8


class Frame:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._kernels = pipeline, pipeline.kernels
        #: Why the roll call ends the step, once it has been read.
        self.objection: Exception | Outcome | None = None
        #: A row of the ranks' flags and one of their digests, once they have been read.
        self.votes: np.ndarray | None = None
        #: Whether the votes have arrived, read or not.
        self.voted = False
        self.veto: Array | None = None
        #: The largest magnitude in the means, once it has been read, if spikes are looked for.
        self.peak = 0.0
        self._unread: dict[Collective, Array] = {}

    @property
    def forbids_means(self) -> bool:
        """By what has been read so far."""
        return bool(self.objection or (self.votes is not None and _unsound(self.votes)))

    def call_roll(self, mark: int, basis: int, bound: bool) -> Rounds[None]:
        pipeline, step = self._pipeline, self._pipeline.arenas.tensors.step
        self._fill(pipeline.roll_call, 2 * step + bound, _pair(mark, basis))
        received = yield pipeline.roll_call
        if not self._take(pipeline.roll_call, received):
            counts, pairs = self._fields(received)
            self.veto = ((counts >> 1 != step) | (pairs != _pair(pipeline.mark, basis))).any()

    def vote(self, flags: int, digest: int, changed: Array | None, binding: bool) -> Rounds[None]:
        """If `changed` holds, this rank withdraws. If `binding`, no mean has been written yet."""
        vote = self._pipeline.vote
        self._fill(vote, flags, digest)
        if changed is not None:
            vote.data[:1] |= self._kernels.cast(changed, "uint8") * WITHDRAWN
        received = yield vote
        self.voted = True
        if not self._take(vote, received) and binding:
            unsound = _unsound(self._fields(received))
            self.veto = unsound if self.veto is None else self.veto | unsound

    def read(self, finite: Finite) -> bool:
        """Bring the answers, the peak and this verdict to the host, in one wait for a device."""
        peak = self._pipeline.arenas.tensors.peak
        peaks = [] if peak is None else [self._kernels.bitcast(peak, "uint8")]
        known, arrived = self._kernels.fetch(finite, *self._unread.values(), *peaks)
        if peaks:
            self.peak = float(arrived.pop().view(np.float32)[0])
        for collective, received in zip(self._unread, arrived):
            self._take(collective, received)
        self._unread.clear()
        return known

    def _fill(self, collective: Collective, *numbers: int) -> None:
        values, data = np.array(numbers, np.int64).view(np.uint8), collective.data
        data[:] = values if isinstance(data, np.ndarray) else self._kernels.upload(values)

    def _fields(self, received: Array) -> Array:
        """A row for each of a message's two numbers, with a column for each rank."""
        if isinstance(received, np.ndarray):
            return received.view(np.int64).reshape(-1, 2).T
        return self._kernels.bitcast(received, "int64").reshape(-1, 2).T

    def _take(self, collective: Collective, received: Array) -> bool:
        """Read the answers if they are on the host, and say whether they were."""
        if not isinstance(received, np.ndarray):
            self._unread[collective] = received
            return False
        if collective is self._pipeline.vote:
            self.votes = self._fields(received)
        else:
            self.objection = self._judge_roll(*self._fields(received))
        return True

    def _judge_roll(self, counts: np.ndarray, pairs: np.ndarray) -> Exception | Outcome | None:
        steps, bindings = np.divmod(counts, 2)
        leeway = 0 if bindings.any() else 1
        marks, bases = pairs.copy().view(np.int32).reshape(-1, 2).T
        if not marks.all():
            return RuntimeError(JOIN_REFUSAL)
        if RENEW in marks:
            return Outcome.RENEW
        if marks[0] < 0 or (marks != marks[0]).any() or np.ptp(steps) > leeway:
            return ValueError(
                f"ranks disagree on the compressor's state: they are at steps {steps.tolist()}, or "
                "one holds another's. If only some ranks have applied a step, their weights "
                f"differ: take or skip each step on all ranks. {handshake.STATE_DIFFERS}"
            )
        if np.ptp(steps):
            self._pipeline.arenas.recount(int(steps.max()))
            return Outcome.RECOUNTED
        return Outcome.UNEVEN if (bases != bases[0]).any() else None


def _pair(mark: int, basis: int) -> int:
    return int(np.array([mark, basis % (2**31 - 1)], np.int32).view(np.int64).item())


def _unsound(votes: Array) -> Array:
    flags, digests = votes
    unsound: Array = ((flags & (WITHDRAWN | FAILED)) | (digests ^ digests[0])).any()
    return unsound
