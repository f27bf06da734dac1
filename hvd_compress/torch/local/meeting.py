"""One meeting: what each rank says in its ballot, and what all then do."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...exchange import Runtime
from ...transport.group import JOIN_REFUSAL
from ..loops.samples import mark_of
from .replica import Replica
from .shared import SharedWeights

#: Horovod casts the first for a rank that has joined.
JOINED, LATER, NOW = range(3)


class Vote(NamedTuple):
    when: int
    #: After how many steps the meeting is.
    step: int = 0
    replica: int = 0
    shard: int = 0
    finite: int = 0
    moved: int = 0
    jumped: int = 0
    shared_digest: int = 0
    answer: int = 0
    buffers_digest: int = 0

    def pack(self) -> np.ndarray:
        return np.array(self, np.int64)


def read_votes(rows: np.ndarray) -> list[Vote]:
    votes = [Vote(*row) for row in rows.tolist()]
    if any(vote.when == JOINED for vote in votes):
        raise RuntimeError(JOIN_REFUSAL)
    return votes


class Meeting:
    """Making it sends nothing. Unless the hosts have `trained`, it is only for edited weights."""

    def __init__(
        self, runtime: Runtime, replica: Replica, shared: SharedWeights, step: int, trained: bool
    ) -> None:
        self._trained = trained
        self._ledger, self._replica, self._shared = runtime.ledger, replica, shared
        with runtime.ledger.coding():
            self._marks = list(map(mark_of, replica.buffers()))
            buffers = zlib.crc32("".join(self._marks).encode())
            self.vote = Vote(
                NOW, step, replica.group.rank, replica.shard, *shared.survey(), buffers
            )

    def hold(self, votes: Sequence[Vote]) -> bool:
        """Make the hosts' weights equal. Say if this host's own were finite, and so counted."""
        for rank, vote in enumerate(votes):
            if vote.step != votes[0].step:
                raise RuntimeError(
                    f"rank 0 wants to meet after step {votes[0].step}, and rank {rank} after step "
                    f"{vote.step}. Call meet() on all ranks, after the same number of steps."
                )
        if not (self._trained or any(vote.moved or not vote.finite for vote in votes)):
            return True
        own, replicas = self.vote, self._replica.group.size
        spoiled = {vote.replica for vote in votes if not vote.finite}
        sound = [vote for vote in votes if vote.replica not in spoiled]
        if sound:
            share = replicas / (replicas - len(spoiled)) * (own.replica not in spoiled)
            checked = bool(own.answer) and not _differ(votes, "answer")
            # A load is in the same step on all hosts, but a spike is one host's own.
            loaded = all(vote.jumped for vote in sound if vote.shard == own.shard)
            if loaded or not self._trained or _differ(votes, "shared_digest"):
                counted = {vote.replica for vote in sound}
                self._shared.step(share, checked, *self._shared.compare(counted, not self._trained))
            else:
                self._shared.step(share, checked)
        else:
            self._shared.go_back()
        if _differ(votes, "buffers_digest"):
            self._share_buffers(source=(sound or votes)[0].replica)
        self._ledger.meetings += 1
        if spoiled:
            self._report(sorted(spoiled), bool(sound))
        return own.replica not in spoiled

    @torch.no_grad()
    def _share_buffers(self, source: int) -> None:
        """Only those that differ travel, since masks and tables may be large."""
        replica = self._replica
        with self._ledger.waiting():
            marks = zip(*replica.group.gather_json(__name__, self._marks))
            unlike = [b for b, theirs in zip(replica.buffers(), marks) if len(set(theirs)) > 1]
            replica.broadcast(unlike, source)
        self._ledger.count_aside(sum(buffer.nbytes for buffer in unlike), messages=3)

    def _report(self, spoiled: list[int], others_counted: bool) -> None:
        fate = "took the other hosts'" if others_counted else "went back to the last meeting's"
        self._ledger.notes["not finite"] = text = (
            f"After step {self.vote.step} the weights of replicas {spoiled} were not finite. They "
            f"{fate}, and what was not finite in their optimizers' state is now zero."
        )
        if self.vote.replica == self.vote.shard == 0:
            warnings.warn(text, stacklevel=2)


def _differ(votes: Sequence[Vote], field: str) -> bool:
    """Among the ranks that hold one shard."""
    return len({(v.shard, getattr(v, field)) for v in votes}) > len({v.shard for v in votes})
