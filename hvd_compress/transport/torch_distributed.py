"""Collectives through `torch.distributed`, which matches them by their order."""

from __future__ import annotations

import atexit
import dataclasses
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..kernels import Array
from .group import Collective, Group
from .torch_buffers import HOST, Buffers

# A collective is waited for once this many later ones have started.
_SLACK = 2
# These claim to serve devices, but only with some collectives or in some builds.
_HOST_BACKENDS = ("gloo", "mpi")
# The host tensors that a backend's threads may still hold, by id.
_lent: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """An alias to give to a collective, which lives for as long as the backend holds it."""
    if tensor.is_cpu:
        tensor = tensor.detach()
        _lent[id(tensor)] = tensor
    return tensor


@atexit.register
def _await_release() -> None:
    """Gloo's threads need Python to let go of a collective, and abort the process once it ends.

    They do so just after the collective has finished, which may be a script's last act.
    """
    deadline = time.monotonic() + 1
    while _lent and time.monotonic() < deadline:
        time.sleep(0.02)


@dataclasses.dataclass
class _Handle:
    work: dist.Work
    buffers: Buffers
    due: int


class DistributedGroup(Group):
    """`done` depends on the calls so far and never on the clock.

    So each rank starts its second rounds at the same place among the group's other collectives,
    such as those of SyncBatchNorm. With NCCL, waiting holds up the current stream and not the host.
    """

    ordered = has_link = True

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._group, self._started = group, 0
        served = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._direct = {kind for kind, name in served.items() if name not in _HOST_BACKENDS}
        if "cpu" in served:
            self._otherwise = HOST
        elif device is not None and device.type in served:
            self._otherwise = device
        else:  # Without an index, this is the current device.
            bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
            self._otherwise = bound or torch.device(next(iter(served)))
        if device is not None and device.type not in self._direct:
            self.detour = f"the process group's backend for it is {served.get(device.type)}"

    def start(self, collective: Collective) -> _Handle:
        if collective.cache is None:
            data = collective.data
            direct = isinstance(data, torch.Tensor) and data.device.type in self._direct
            collective.cache = Buffers(collective, None if direct else self._otherwise)
        buffers = collective.cache
        how: dict[str, Any] = {"group": self._group, "async_op": True}
        if collective.kind != "allgather":
            sends, receives = collective.splits or (None, None)
            tensors = buffers.received, lend(buffers.outgoing())
            work = dist.all_to_all_single(*tensors, receives, sends, **how)
        elif buffers.received.is_cpu:
            rows = list(buffers.received.view(self.size, -1))
            work = dist.all_gather(rows, lend(buffers.outgoing()), **how)
        else:  # Given a list, NCCL would copy each rank's part once more.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            work = gather(buffers.received, lend(buffers.outgoing()), **how)
        self._started += 1
        assert work is not None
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


def connect(group: dist.ProcessGroup | None = None, device: torch.device | None = None) -> Group:
    """`device` is the model's. Host data go through it if the group serves no CPU tensors."""
    return DistributedGroup(group, device)
