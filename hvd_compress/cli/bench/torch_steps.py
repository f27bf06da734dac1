"""PyTorch training steps under each method, on the ranks of this job."""

from __future__ import annotations

import copy
import functools
import gc
import importlib
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from ...kernels import default_threads
from ...torch import ddp_hook
from ..errors import CommandError
from ..torch_ranks import TorchRanks
from . import methods
from .turns import Contender, take_turns
from .workload import Workload, make

_STOCK = {methods.DENSE: "none", "hvd-fp16": "fp16"}
# The weights barely move, so that every method meets gradients of the same kind.
_RATE = 1e-6


def measure(job: Mapping[str, Any]) -> list[dict[str, Any]]:
    hvd: Any = importlib.import_module("horovod.torch") if job["horovod"] else TorchRanks()
    if job["horovod"]:
        hvd.init()
    torch.set_num_threads(default_threads(hvd.local_size()))
    device, enough = torch.device("cpu"), torch.cuda.device_count() >= hvd.local_size()
    if job["device"] == "cuda" and not enough:
        raise CommandError(f"--device cuda needs a GPU for each of {hvd.local_size()} local ranks")
    if job["device"] != "cpu" and enough:
        device = torch.device("cuda", hvd.local_rank())
        torch.cuda.set_device(device)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        if job["horovod"] and any(method.startswith("ddp") for method in job["methods"]):
            _start_distributed(hvd, device, scratch)
        for name in job["models"]:
            torch.manual_seed(hvd.rank())
            workload, through = make(name, device), hvd if job["horovod"] else None
            contenders = {m: _contender(m, workload, through) for m in job["methods"]}
            rows += take_turns(hvd, job, name, contenders)
            del contenders
            gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()
        if job["horovod"]:
            hvd.barrier()
    return rows


def _start_distributed(hvd: Any, device: torch.device, scratch: str) -> None:
    rank, size = hvd.rank(), hvd.size()
    if size == hvd.local_size():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store: Any = dist.FileStore(f"{hvd.broadcast_object(scratch)}/store", size)
    else:
        if interface := os.environ.get("HOROVOD_GLOO_IFACE"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        host = hvd.broadcast_object(socket.gethostname())
        store = None if rank else dist.TCPStore(host, 0, size, True, wait_for_workers=False)
        port = hvd.broadcast_object(store and store.port, name="port")  # Or its type names it.
        store = store or dist.TCPStore(host, port, size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def _contender(method: str, workload: Workload, hvd: Any) -> Contender:
    """Without Horovod, every codec goes through DDP's hook."""
    # Hooks need parameters of their own, but these can share their memory.
    twins = {
        id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in workload.model.parameters()
    }
    model = copy.deepcopy(workload.model, twins)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    compression = None if method in methods.PEERS else methods.compressor(method)
    if method.startswith("ddp") or (compression and hvd is None):
        # On Gloo, PyTorch's PowerSGD hook can hang with more than one bucket.
        one_bucket: Any = {"bucket_cap_mb": 1 << 11} if method == "ddp-powersgd" else {}
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, **one_bucket
        )
        if compression:
            model.register_comm_hook(*ddp_hook(compression, model, optimizer))
        elif method == "ddp-fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif method == "ddp-powersgd":
            state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method != methods.ALONE:
        named = [(f"{method}.{name}", p) for name, p in model.named_parameters()]
        sent_as = compression or getattr(hvd.Compression, _STOCK[method])
        optimizer = hvd.DistributedOptimizer(optimizer, named, sent_as)
    return Contender(functools.partial(_train, model, optimizer, workload), compression)


def _train(model: torch.nn.Module, optimizer: Any, workload: Workload, steps: int) -> list[float]:
    times = []
    for _ in range(steps):
        started = time.perf_counter()
        workload.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        if workload.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times
