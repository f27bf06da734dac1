"""The two small messages around a step's buckets.

The roll call comes first, and catches ranks whose state has drifted or that have joined. The vote
comes last: each rank says whether all that it sent is sound, so that a failure on one rank ends the
step alike on all. It also carries the squared norm of each rank's own gradient.

Answers that arrive on a device are read only at the end of the step. Until then a flag there, the
veto, keeps the kernels from writing means that the answers rule out.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..kernels import Array, Finite, Kernels
from ..transport.group import JOIN_REFUSAL, Collective, Group, Rounds, complete
from ..transport.relay import Routes
from ..transport.topology import Topology
from .context import Outcome
from .handshake import STATE_DIFFERS
from .pipeline import Pipeline

#: A vote's flags. The client's own follow them.
WITHDRAWN, FAILED, WOKEN, DETACHED, CLIENT_FLAG = 1, 2, 4, 8, 16
# An answer as it travels: twice the step plus 1 if it is binding, and the other fields in turn.
_WIRE = struct.Struct("<IHHIIQ")
# These stand in the place of an exchange's number. Horovod sends zeros for a rank that has joined.
_JOINED, _RENEW, _AT_CHECKPOINT, _ABSTAINS, _FIRST_SERIAL = range(5)
#: What `save` and `load` ask of a script.
ON_ALL_RANKS = (
    "Call it on all ranks, after the same step: not under `if rank == 0`, and not in a signal "
    "handler. Only rank 0 touches the file."
)


class Answer(NamedTuple):
    """What a rank says in the roll call. Without a `serial`, it asks for a new exchange."""

    serial: int | None = None
    #: The codec's mark, or 0 if this rank holds another's state.
    codec: int = 0
    step: int = 0
    #: True if the last step changed the weights or the decay state.
    binding: bool = True
    accumulated_digest: int = 0
    frozen_digest: int = 0
    learnt_digest: int = 0
    #: Whether this rank sends the step's messages with nothing in them, and tells nothing else.
    abstains: bool = False

    def pack(self) -> np.ndarray:
        exchange = _ABSTAINS if self.abstains else _RENEW
        if self.serial is not None:
            exchange = _FIRST_SERIAL + self.serial % (2**16 - _FIRST_SERIAL)
        count = (2 * self.step + self.binding) % 2**32
        digests = self.accumulated_digest % (2**32 - 5), self.frozen_digest, self.learnt_digest
        return np.frombuffer(bytearray(_WIRE.pack(count, exchange, self.codec, *digests)), np.uint8)


def check_in_sync(group: Group, answer: Answer) -> bool:
    """Call the roll and wait for it. False means that all ranks must make a new exchange."""
    if isinstance(objection := _judge(_call_roll(group, answer.pack())), Exception):
        raise objection
    return objection is None


def check_at_checkpoint(group: Group) -> None:
    """The first message of `save` and `load`. Ranks that have gone on get it as a roll call."""
    own = np.frombuffer(bytearray(_WIRE.pack(0, _AT_CHECKPOINT, 0, 0, 0, 0)), np.uint8)
    if error := _absence(_call_roll(group, own)):
        raise error


def _call_roll(group: Group, own: np.ndarray) -> np.ndarray:
    roll = Collective(group.for_steps(own), "allgather", "hvd_compress.roll", own, roll_call=True)
    routes = Routes(roll.group, Kernels(), group.topology or Topology(()))
    roll.group.expect(routes.add([roll]), codec="")
    return complete(routes.run(roll))


def _absence(received: np.ndarray) -> RuntimeError | None:
    places = [place for _, place, *_ in _WIRE.iter_unpack(received.data)]
    if _JOINED in places:
        return RuntimeError(JOIN_REFUSAL)
    there = [place == _AT_CHECKPOINT for place in places]
    if any(there) and not all(there):
        return RuntimeError(
            f"rank {there.index(True)} called hvd_compress.save or load while rank "
            f"{there.index(False)} went on, or was in a step that an error had cut short. "
            f"{ON_ALL_RANKS}"
        )
    return None


def _steps(received: np.ndarray) -> list[int]:
    return [count // 2 for count, *_ in _WIRE.iter_unpack(received.data)]


def _judge(received: np.ndarray) -> Exception | Outcome | None:
    counts, exchanges, codecs, accumulated, frozen, learnt = map(
        set, zip(*_WIRE.iter_unpack(received.data))
    )
    if not exchanges.isdisjoint((_JOINED, _AT_CHECKPOINT)):
        return _absence(received)
    if _ABSTAINS in exchanges:
        return Outcome.WITHDRAWN
    if _RENEW in exchanges or len(exchanges) > 1:
        return Outcome.RENEW
    apart, binding = max(counts) // 2 - min(counts) // 2, any(count % 2 for count in counts)
    # Ranks may have ended the last step differently only if none has acted on it.
    unlike = apart or len(accumulated) > 1
    if apart > 1 or len(codecs) > 1 or 0 in codecs or (unlike and binding):
        return ValueError(
            f"ranks disagree on the compressor's state: they are at steps {_steps(received)}, "
            "or one holds another's. If only some ranks have applied a step, their weights "
            f"differ: take or skip each step on all ranks. {STATE_DIFFERS}"
        )
    if apart or len(learnt) > 1:
        return Outcome.RECOUNTED
    if unlike:
        return Outcome.UNEVEN
    return Outcome.FROZEN if len(frozen) > 1 else None


class Consensus:
    """The roll call and the vote of one step. If `strict`, unlike frozen tensors end the step."""

    def __init__(self, pipeline: Pipeline, strict: bool) -> None:
        self._pipeline, self._kernels, self._strict = pipeline, pipeline.kernels, strict
        #: Why the roll call ends the step, and whether this rank has counted fewer than another.
        self.objection: Exception | Outcome | None = None
        self.behind = self.frozen_differ = self.learnt_differ = False
        #: Whether a rank is elsewhere or has another codec, so that its messages will never come.
        self.unmatched = False
        #: Each rank's flags, once they have been read.
        self.votes: np.ndarray | None = None
        #: The mean of the ranks' norms, which the exact mean's norm cannot exceed.
        self.norm = 0.0
        #: Whether the votes have arrived, read or not.
        self.voted = False
        self.veto: Array | None = None
        self._unread: dict[Collective, Array] = {}

    @property
    def forbids_means(self) -> bool:
        """By what has been read so far."""
        return bool(self.objection or (self.votes is not None and _unsound(self.votes)))

    def call_roll(self, answer: Answer) -> Rounds[None]:
        roll, own = self._pipeline.roll_call, answer.pack()
        self._fill(roll, own)
        received = yield from self._pipeline.routes.run(roll)
        if not self._take(roll, received):
            counts, digests, learnts = self._kernels.bitcast(received, "int64").reshape(-1, 3).T
            count, digest, learnt = own.view(np.int64).tolist()
            compared = -1 if self._strict else 2**32 - 1  # The frozen tensors' digest comes last.
            unlike = (counts >> 1 != count >> 1) | ((digests ^ digest) & compared != 0)
            self.veto = (unlike | (learnts != learnt)).any() | (not answer.codec)

    def vote(
        self, flags: Callable[[], int], conditions: Mapping[int, Finite], revocable: bool
    ) -> Rounds[None]:
        """`flags` are asked for in each round. Others are set if their condition holds.

        A condition may be on a device.
        """
        vote, squares = self._pipeline.vote, self._pipeline.arenas.tensors.squares

        def fill() -> None:
            known = sum(flag for flag, holds in conditions.items() if holds is True)
            self._fill(vote, np.array([flags() | known], np.int64).view(np.uint8))
            if squares is not None:
                with np.errstate(over="ignore"):
                    self._kernels.bitcast(vote.data, "float32")[1:] = squares
            for flag, holds in conditions.items():
                if not isinstance(holds, bool):
                    vote.data[:1] |= self._kernels.cast(holds, "uint8") * flag

        received = yield from self._pipeline.routes.run(vote, fill)
        self.voted = True
        if not self._take(vote, received) and revocable:
            unsound = _unsound(self._kernels.bitcast(received, "int64"))
            self.veto = unsound if self.veto is None else self.veto | unsound

    def read(self, finite: Finite) -> bool:
        """Bring the answers and this verdict to the host, in one wait for a device."""
        known, arrived = self._kernels.fetch(finite, *self._unread.values())
        for collective, received in zip(self._unread, arrived):
            self._take(collective, received)
        self._unread.clear()
        return known

    def _fill(self, collective: Collective, values: np.ndarray) -> None:
        data = collective.data
        data[:] = values if isinstance(data, np.ndarray) else self._kernels.upload(values)

    def _take(self, collective: Collective, received: Array) -> bool:
        """Read the answers if they are on the host, and say whether they were."""
        if not isinstance(received, np.ndarray):
            self._unread[collective] = received
            return False
        if collective is self._pipeline.vote:
            self.votes = received.view(np.int32)[::2]
            self.norm = float(np.sqrt(received.view(np.float32)[1::2], dtype=float).mean())
        else:
            self.frozen_differ = (objection := _judge(received)) is Outcome.FROZEN
            self.objection = None if self.frozen_differ and not self._strict else objection
            if isinstance(objection, Exception) and collective.group.names_peers:
                codecs = {codec for _, _, codec, *_ in _WIRE.iter_unpack(received.data)}
                self.unmatched = len(codecs - {0}) > 1 or bool(_absence(received))
            if objection is Outcome.RECOUNTED:
                self.behind = (steps := _steps(received))[collective.group.rank] < max(steps)
                self.learnt_differ = len({a[-1] for a in _WIRE.iter_unpack(received.data)}) > 1
        return True


def _unsound(votes: Array) -> Array:
    return (votes & (WITHDRAWN | FAILED)).any()
