"""Collectives through `torch.distributed`, which matches them by their order."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..groups import Collective, Group
from ..kernels import Array
from .buffers import Buffers

# A collective is waited for once this many later ones have started.
_SLACK = 2


@dataclasses.dataclass
class _Handle:
    work: dist.Work
    buffers: Buffers
    due: int


class DistributedGroup(Group):
    """`done` depends on the calls so far and never on the clock.

    So each rank starts its second rounds at the same place among the group's other collectives,
    such as those of SyncBatchNorm.
    """

    ordered = True

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._group, self._started = group, 0
        nccl = dist.get_backend(group) == "nccl"
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if nccl else "cpu")

    def start(self, collective: Collective) -> _Handle:
        if collective.cache is None:
            collective.cache = Buffers(collective, self._device)
        buffers, how = collective.cache, {"group": self._group, "async_op": True}
        if collective.kind == "allgather":
            rows = list(buffers.received.view(self.size, -1))
            work = dist.all_gather(rows, buffers.outgoing(), **how)
        else:
            sends, receives = collective.splits or (None, None)
            work = dist.all_to_all_single(
                buffers.received, buffers.outgoing(), receives, sends, **how
            )
        self._started += 1
        return _Handle(work, buffers, self._started + _SLACK)

    def done(self, handle: _Handle) -> bool:
        return handle.due <= self._started

    def result(self, handle: _Handle) -> Array:
        handle.work.wait()
        return handle.buffers.result()

    def idle(self, handles: Sequence[_Handle]) -> None:
        oldest = min(handles, key=lambda handle: handle.due)
        oldest.work.wait()
        oldest.due = 0


def connect(group: dist.ProcessGroup | None = None) -> Group:
    return DistributedGroup(group)
