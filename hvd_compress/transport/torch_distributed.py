"""Collectives through `torch.distributed`, which matches them by their order.

Those of a step must not wait for their turn among the model's own, so `torch_peers` sends them.
"""

from __future__ import annotations

import atexit
import os
import time
import weakref
from typing import Any, cast

import torch
import torch.distributed as dist

from ..kernels import Array
from .group import Collective, Group
from .topology import Topology
from .torch_buffers import HOST, Buffers
from .torch_peers import BatchedPeers, TaggedPeers

# These claim to serve devices, but only with some collectives or in some builds.
_HOST_BACKENDS = ("gloo", "mpi")
# The host tensors that a backend's threads may still hold, by id.
_lent: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_topologies: weakref.WeakKeyDictionary[dist.ProcessGroup, Topology | None]
_topologies = weakref.WeakKeyDictionary()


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


class DistributedGroup(Group):
    ordered = has_link = True

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self._group = group = group or cast(dist.ProcessGroup, dist.group.WORLD)
        self._backends = served = dict(
            pair.split(":") for pair in dist.get_backend_config(group).split(",")
        )
        self._direct = {kind for kind, name in served.items() if name not in _HOST_BACKENDS}
        if "cpu" in served:
            self._otherwise = HOST
        elif device is not None and device.type in served:
            self._otherwise = device
        else:  # Without an index, this is the current device.
            bound = getattr(group, "bound_device_id", None)
            self._otherwise = bound or torch.device(next(iter(served)))
        if device is not None and device.type not in self._direct:
            self.detour = f"the process group's backend for it is {served.get(device.type)}"

    @property
    def topology(self) -> Topology | None:
        return _topologies.get(self._group)

    @topology.setter
    def topology(self, topology: Topology | None) -> None:
        _topologies[self._group] = topology

    def for_steps(self, data: Array) -> Group:
        device = self._device_for(data)
        if self._backends[device.type] == "gloo":
            return TaggedPeers(self._group, device)
        direct = isinstance(data, torch.Tensor) and data.device == device
        return BatchedPeers(self._group, device, queues=direct and device.type == "cuda")

    def start(self, collective: Collective) -> tuple[dist.Work, Buffers]:
        buffers = Buffers.of(collective, self._device_for(collective.data))
        sent = lend(buffers.outgoing(collective.spread()))
        how: dict[str, Any] = {"group": self._group, "async_op": True}
        if collective.kind != "allgather":
            sends, receives = collective.splits or (None, None)
            work = dist.all_to_all_single(buffers.received, sent, receives, sends, **how)
        elif buffers.received.is_cpu:
            work = dist.all_gather(list(buffers.received.view(self.size, -1)), sent, **how)
        else:  # Given a list, NCCL would copy each rank's part once more.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            work = gather(buffers.received, sent, **how)
        assert work is not None
        return work, buffers

    def result(self, handle: tuple[dist.Work, Buffers]) -> Array:
        work, buffers = handle
        work.wait()
        return buffers.result()

    def _device_for(self, data: Array) -> torch.device:
        direct = isinstance(data, torch.Tensor) and data.device.type in self._direct
        return data.device if direct else self._otherwise


def connect(group: dist.ProcessGroup | None = None, device: torch.device | None = None) -> Group:
    """`device` is the model's. Host data go through it if the group serves no CPU tensors."""
    return DistributedGroup(group, device)
