"""Collectives through `horovod.torch`. They are named, so ranks may start them in any order."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from functools import partial

import horovod.torch as hvd
import numpy as np
import torch
from horovod.torch import mpi_ops

from ..kernels import Array
from .group import JOIN_REFUSAL, Collective, Group, is_elastic
from .torch_buffers import HOST, Buffers

#: Horovod's handle, and a function that gives the bytes received.
_Handle = tuple[int, Callable[[], Array]]
# A wait sleeps for this share of the time that it has taken so far, within these bounds.
_SLEEP_SHARE, _LEAST_SLEEP, _MOST_SLEEP = 1 / 8, 1e-4, 2e-3


def generation() -> object:
    """An object that each `hvd.init()` replaces."""
    return mpi_ops._handle_map


class HorovodGroup(Group):
    has_link = True

    def __init__(self, process_set: hvd.ProcessSet) -> None:
        self.rank, self.size = process_set.rank(), process_set.size()
        self.local_size, self.elastic = hvd.local_size(), is_elastic()
        self._process_set, self._generation = process_set, generation()
        self.detour = _detour()

    def start(self, collective: Collective) -> _Handle:
        if collective.roll_call:
            return self._start_as_sum(collective)
        buffers = Buffers.of(collective, HOST if self.detour else None)
        sent, where = buffers.outgoing(collective.spread()), (collective.name, self._process_set)
        # The public calls would allocate, and so page in, a new output every step.
        if collective.kind == "allgather":
            handle = mpi_ops._allgather_async(sent, buffers.received, *where)
            return handle, partial(_received, buffers)
        splits = collective.splits and collective.splits[0]
        outputs = buffers.received, torch.empty(self.size, dtype=torch.int32, device=HOST)
        handle = mpi_ops._alltoall_async(sent, splits, *outputs, *where)
        return handle, partial(_received, buffers)

    def _start_as_sum(self, collective: Collective) -> _Handle:
        rows = collective.addends()
        handle = hvd.allreduce_async_(
            torch.from_numpy(rows), name=collective.name, op=hvd.Sum, process_set=self._process_set
        )
        return handle, rows.view(np.uint8).ravel

    def result(self, handle: _Handle) -> Array:
        began = time.perf_counter()
        while not hvd.poll(handle[0]):  # Horovod's own wait spins on a core.
            waited = time.perf_counter() - began
            time.sleep(min(max(_SLEEP_SHARE * waited, _LEAST_SLEEP), _MOST_SLEEP))
        try:
            hvd.synchronize(handle[0])
        except hvd.HorovodInternalError as error:
            if "with Join" in str(error):
                raise RuntimeError(JOIN_REFUSAL) from error
            raise
        return handle[1]()

    def expired(self) -> bool:
        return self._generation is not generation()


def _received(buffers: Buffers) -> Array:
    # With asynchronous completion, Horovod holds up only the default stream until NCCL is done.
    if (device := buffers.received.device).type == "cuda":
        current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        if current != default:
            current.wait_stream(default)
    return buffers.result()


def _detour() -> str:
    if not hvd.nccl_built():
        return "Horovod was built without NCCL"
    # That allgather copies with memcpy, and autotuning tries it unless it is pinned.
    pinned = "HOROVOD_HIERARCHICAL_ALLGATHER"
    switch = os.environ.get(pinned, os.environ.get("HOROVOD_AUTOTUNE", ""))
    if hvd.mpi_enabled() and re.match(r"\s*\+?0*[1-9]", switch):  # Horovod reads it with strtol.
        return f"Horovod's hierarchical allgather cannot take device memory: set {pinned}=0"
    return ""


def connect(process_set: hvd.ProcessSet = hvd.global_process_set) -> Group | None:
    return HorovodGroup(process_set) if process_set.included() else None
