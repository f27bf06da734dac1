"""The sharded exchange: each rank averages one shard and encodes it again, with feedback."""

from __future__ import annotations

from ..codecs import Bucket
from ..kernels import Kernels, Table
from ..transport.group import Collective, Group, Rounds
from .base import BucketPlan, Mean, Memory, Reducer, StepNotes


class ShardedReducer(Reducer):
    def __init__(
        self, plan: BucketPlan, group: Group, kernels: Kernels, arenas: Memory, name: str
    ) -> None:
        super().__init__(plan, group, kernels, arenas, name)
        shard_bytes = plan.payload_bytes // group.size
        self.collectives = [
            Collective(
                group, "alltoall", f"{name}.shard", kernels.zeros(plan.payload_bytes, "uint8")
            ),
            Collective(group, "allgather", f"{name}.mean", kernels.zeros(shard_bytes, "uint8")),
        ]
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
