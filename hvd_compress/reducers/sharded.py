"""The sharded exchange: each rank averages one shard and encodes it again, with feedback."""

from __future__ import annotations

from ..codecs import Bucket
from ..kernels import Table
from ..transport.group import Rounds
from .base import Mean, Reducer, StepNotes, message


class ShardedReducer(Reducer):
    def _prepare(self, name: str) -> None:
        plan, group, kernels, arenas = self.plan, self._group, self._kernels, self._arenas
        shard_bytes = plan.payload_bytes // group.size
        scatter = message(group, kernels, "alltoall", f"{name}.shard", plan.payload_bytes)
        gather = message(group, kernels, "allgather", f"{name}.mean", shard_bytes)
        self.collectives = [scatter, gather]
        rows = [row for row, ctx in enumerate(plan.contexts) if ctx.rank == group.rank]
        pieces = plan.pieces[rows]
        pieces["start"] -= group.rank * shard_bytes
        self.shard_pieces = Table(arenas.tensors, pieces)
        self._shard = Bucket(kernels, self.shard_pieces, [plan.contexts[row] for row in rows])
        self._means = Bucket(kernels, Table(arenas.tensors, plan.pieces, stage=1), plan.contexts)

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        scatter, gather = self.collectives
        self._encode(notes, scatter.data)
        shards = yield scatter
        self._codec.recode_bucket(self._shard, shards.reshape(self._group.size, -1), gather.data)
        replies = yield gather
        return self._mean(self._means, replies.reshape(1, -1))
