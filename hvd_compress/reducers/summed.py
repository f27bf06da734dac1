"""The allreduce exchange, for payloads that are plain numbers and decode linearly."""

from __future__ import annotations

from ..kernels import WIDTHS, Array, Kernels
from ..transport.group import Group, Rounds
from .base import Mean, Reducer, StepNotes, message


def shard_bytes(size: int, ranks: int) -> int:
    """Equal shards of `size` bytes, each a multiple of 4."""
    return 4 * -(-size // (4 * ranks))


class Allreduce:
    """Averages `size` bytes of `dtype` values in `buffer`, in float32 and in rank order.

    At two ranks a gather sends no more than an allreduce, in half the rounds.
    """

    def __init__(self, group: Group, kernels: Kernels, name: str, size: int, dtype: str) -> None:
        self._ranks, self._kernels, self._dtype = group.size, kernels, dtype
        if group.size <= 2:
            self.collectives = [message(group, kernels, "allgather", name, size)]
        else:
            shard = shard_bytes(size, group.size)
            first = message(group, kernels, "alltoall", f"{name}.shard", shard * group.size)
            self.collectives = [first, message(group, kernels, "allgather", f"{name}.mean", shard)]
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
    def _prepare(self, name: str) -> None:
        size, dtype = self.plan.payload_bytes, self._codec.wire_dtype
        self._allreduce = Allreduce(self._group, self._kernels, name, size, dtype)
        self.collectives = self._allreduce.collectives

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        self._encode(notes, self._allreduce.buffer)
        return self._mean(self.bucket, (yield from self._allreduce.run()))
