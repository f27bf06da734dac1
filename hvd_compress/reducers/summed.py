"""The allreduce exchange, for payloads that are plain numbers and decode linearly."""

from __future__ import annotations

from ..kernels import WIDTHS, Array, Kernels
from ..transport.group import Collective, Group, Rounds
from .base import BucketPlan, Mean, Memory, Reducer, StepNotes


class Allreduce:
    """Averages `size` bytes of `dtype` values in `buffer`, in float32 and in rank order.

    At two ranks a gather sends no more than an allreduce, in half the rounds.
    """

    def __init__(self, group: Group, kernels: Kernels, name: str, size: int, dtype: str) -> None:
        self._ranks, self._kernels, self._dtype = group.size, kernels, dtype
        if group.size <= 2:
            self.collectives = [Collective(group, "allgather", name, kernels.zeros(size, "uint8"))]
        else:
            shard = 4 * -(-size // (4 * group.size))
            self.collectives = [
                Collective(
                    group, "alltoall", f"{name}.shard", kernels.zeros(shard * group.size, "uint8")
                ),
                Collective(group, "allgather", f"{name}.mean", kernels.zeros(shard, "uint8")),
            ]
        self.buffer = self.collectives[0].data

    def run(self) -> Rounds[Array]:
        """Gives rows of bytes whose mean is the result."""
        first, *later = self.collectives
        kernels, rows = self._kernels, (yield first).reshape(self._ranks, -1)
        for gather in later:
            if self._dtype == "float32":
                kernels.mean(self._dtype, rows, 0, kernels.bitcast(gather.data, "float32"))
            else:
                mean = kernels.empty(len(gather.data) // WIDTHS[self._dtype])
                kernels.mean(self._dtype, rows, 0, mean)
                kernels.narrow(self._dtype, mean, gather.data)
            rows = (yield gather).reshape(1, -1)
        return rows


class SummedReducer(Reducer):
    def __init__(
        self, plan: BucketPlan, group: Group, kernels: Kernels, arenas: Memory, name: str
    ) -> None:
        super().__init__(plan, group, kernels, arenas, name)
        self._allreduce = Allreduce(group, kernels, name, plan.payload_bytes, plan.codec.wire_dtype)
        self.collectives = self._allreduce.collectives

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        self._encode(notes, self._allreduce.buffer)
        return self._mean(self.bucket, (yield from self._allreduce.run()))
