"""PyTorch training steps under each method, on the ranks of this job."""

from __future__ import annotations

import collections
import copy
import functools
import gc
import importlib
import inspect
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
from ...torch import attach, ddp_hook
from ..errors import CommandError
from ..torch_ranks import TorchRanks
from . import methods
from .turns import Contender, layout_of, take_turns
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
        if job["horovod"] and any(map(methods.is_distributed, job["methods"])):
            _start_distributed(hvd, device, scratch)
        sharded = any(method.startswith(methods.FSDP) for method in job["methods"])
        mesh = _mesh(hvd, device) if sharded else None
        for name in job["models"]:
            torch.manual_seed(hvd.rank())
            workload, through = make(name, device), hvd if job["horovod"] else None
            contenders = {m: _contender(m, workload, through, mesh) for m in job["methods"]}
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


def _mesh(hvd: Any, device: torch.device) -> Any:
    """Ranks on a single host each stand for a host, since each has a link of its own."""
    from torch.distributed.device_mesh import DeviceMesh

    rows = layout_of(hvd).mesh()
    rows = rows if len(rows) > 1 else [[rank] for rank in rows[0]]
    return DeviceMesh(device.type, rows, mesh_dim_names=("replicate", "shard"))


def _shard(model: torch.nn.Module, mesh: Any) -> None:
    """Each layer of the model's outermost lists is a unit, unless it shares a weight."""
    from torch.distributed.fsdp import fully_shard

    def layers(module: torch.nn.Module) -> list[torch.nn.Module]:
        if isinstance(module, (torch.nn.Sequential, torch.nn.ModuleList)):
            return list(module.children())
        return [layer for child in module.children() for layer in layers(child)]

    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for layer in layers(model):
        own = {uses[id(p)] for p in layer.parameters()} == {1}
        if own and not isinstance(layer, (torch.nn.ModuleList, torch.nn.ModuleDict)):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _replicate(model: torch.nn.Module, method: str) -> torch.nn.parallel.DistributedDataParallel:
    ddp = torch.nn.parallel.DistributedDataParallel
    options: dict[str, Any] = {"gradient_as_bucket_view": True}
    if method == "ddp-powersgd":  # On Gloo, that hook can hang with more than one bucket.
        options["bucket_cap_mb"] = 1 << 11
    if "init_sync" in inspect.signature(ddp).parameters:
        options["init_sync"] = False  # Timing needs no equal weights, and they are slow to send.
    return ddp(model, **options)


@functools.wraps(powerSGD_hook.powerSGD_hook)  # DDP checks a hook's annotations.
def _powersgd(state: powerSGD_hook.PowerSGDState, bucket: dist.GradBucket) -> Any:
    """The stock hook, except that its dense first steps, which are not timed, send nothing."""
    if state.iter >= state.start_powerSGD_iter:
        return powerSGD_hook.powerSGD_hook(state, bucket)
    state.maybe_increase_iter(bucket)
    unsent: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    unsent.set_result(bucket.buffer())
    return unsent


def _contender(method: str, workload: Workload, hvd: Any, mesh: Any) -> Contender:
    """Without Horovod, every codec goes through DDP's hook."""
    compression = None if method in methods.PEERS else methods.compressor(method)
    # Hooks need parameters of their own, but these can share their memory, unless it is sent.
    alone = compression and compression.get_config()["local_steps"]
    shared = () if alone else workload.model.parameters()
    twins = {id(p): torch.nn.Parameter(p.data, p.requires_grad) for p in shared}
    model = copy.deepcopy(workload.model, twins)
    if sharded := method.startswith(methods.FSDP):
        _shard(model, mesh["shard"] if method == methods.FSDP_ALONE else mesh)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    if sharded:
        if compression:
            attach(compression, model, optimizer)
    elif method.startswith("ddp") or (compression and hvd is None):
        model = _replicate(model, method)
        if compression:
            model.register_comm_hook(*ddp_hook(compression, model, optimizer))
        elif method == "ddp-fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif method == "ddp-powersgd":
            state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
            model.register_comm_hook(state, _powersgd)
    elif method != methods.ALONE:
        named = [(f"{method}.{name}", p) for name, p in model.named_parameters()]
        sent_as = compression or getattr(hvd.Compression, _STOCK[method])
        optimizer = hvd.DistributedOptimizer(optimizer, named, sent_as)
    steady = compression is None and method != "ddp-powersgd"
    return Contender(functools.partial(_train, model, optimizer, workload), compression, steady)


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
