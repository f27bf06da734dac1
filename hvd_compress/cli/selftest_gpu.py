"""What `doctor --gpu` trains: `python -m hvd_compress.cli.selftest_gpu cuda nccl`.

Four ranks take a few steps in each layout, first with the C library over Gloo and then on the
device. They share the GPUs that there are. Every gradient is exact in float32, so the means must
have the same bits.
"""

from __future__ import annotations

import datetime
import importlib
import os
import signal
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..compressors import OneBit
from ..torch import attach
from ..torch.work import local

RANKS = 4
#: Rank 0 prints this ahead of what it starts next. A rank prints the other ahead of a wrong mean.
STAGE, WRONG = "trying: ", "wrong: "
#: The stage that runs none of this package's code.
BARE = "the backend alone"
PASSED = f"{RANKS} ranks trained"
_FSDP = "FSDP2"
_LAYOUTS: dict[str, dict[str, Any]] = {
    "gather": {"exchange": "gather"},
    "sharded": {"exchange": "sharded"},
    "two levels": {"hierarchical": 2},
    _FSDP: {},
}
# FSDP2 sends during the backward pass from its third step on.
_STEPS, _LAYERS, _WIDTH = 4, 3, 2048
_PATIENCE = datetime.timedelta(seconds=120)


class _Summed(torch.autograd.Function):
    """Has a collective in its backward pass, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := gradients[0].clone(memory_format=torch.contiguous_format))
        return total


class _Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(_WIDTH))

    def forward(self, total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return _Summed.apply(total) + self.weight * x


class _Model(torch.nn.Module):
    """A weight's gradient is its row of the batch, times a power of the number of ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(_Layer() for _ in range(_LAYERS))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        total = torch.zeros_like(batch[0])
        for layer, x in zip(self.layers, batch):
            total = layer(total, x)
        return total.sum()


def _means(layout: str, back_end: str, device: torch.device) -> torch.Tensor:
    """A row for each step."""
    os.environ["HVD_COMPRESS_BACKEND"] = back_end
    model: Any = _Model().to(device)
    if layout == _FSDP:
        from torch.distributed.fsdp import fully_shard  # An old torch lacks it.

        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4 * _WIDTH / 2**20)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    # Each layer is a bucket, also where a rank has only half of it.
    size = 4 * _WIDTH // (2 if layout in (_FSDP, "two levels") else 1)
    options = {"momentum": 0.5, "min_bytes": 0, "bucket_bytes": size, **_LAYOUTS[layout]}
    attach(OneBit(**options), model, optimizer)
    draws, rows = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        model(torch.randn(_LAYERS, _WIDTH, generator=draws).to(device)).backward()
        rows.append(torch.cat([local(weight.grad) for weight in model.parameters()]))
        optimizer.step()
    return torch.stack(rows).cpu()


def _confine(rank: int) -> None:
    """Make NCCL take each rank for a host of its own, which it reaches by sockets on loopback.

    It refuses two ranks on one GPU only if they have the same host.
    """
    for name in [n for n in os.environ if n.startswith("NCCL_") and "DEBUG" not in n]:
        del os.environ[name]  # A cluster's settings may name its network.
    os.environ.update(
        NCCL_HOSTID=f"hvd-compress-{rank}",
        NCCL_NET="Socket",
        NCCL_NET_PLUGIN="none",
        NCCL_MNNVL_ENABLE="0",  # Or NVLink would join the hosts again.
        NCCL_SOCKET_IFNAME="lo",
        GLOO_SOCKET_IFNAME="lo",
    )


def _send_bare(rank: int, device: torch.device) -> None:
    """A collective, and a message to each peer. Gloo sends those only from the host."""
    dist.all_reduce(ones := torch.ones(RANKS, device=device))
    sent = ones.cpu() if dist.get_backend() == "gloo" else ones
    dist.all_to_all_single(received := torch.empty_like(sent), sent * rank)
    if received.tolist() != [RANKS * peer for peer in range(RANKS)]:
        raise RuntimeError(f"rank {rank} received {received.tolist()}")


def _rank(rank: int, kind: str, backend: str, folder: str) -> None:
    def begin(stage: str) -> None:
        if rank == 0:
            print(STAGE + stage, flush=True)

    def join(name: str, store: str) -> None:
        dist.init_process_group(name, f"file://{folder}/{store}", _PATIENCE, RANKS, rank)

    # A rank gets this signal when its parent ends, and must end even if it is stuck in NCCL.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(1)
    _confine(rank)
    device = torch.device(kind)
    # FSDP2 itself needs NCCL on a GPU.
    layouts = [name for name in _LAYOUTS if name != _FSDP or (kind, backend) != ("cuda", "gloo")]
    begin("the C library over Gloo")
    join("gloo", "host")
    wanted = [_means(layout, "host", torch.device("cpu")) for layout in layouts]
    dist.barrier()
    dist.destroy_process_group()

    begin(BARE)
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device(kind, rank % torch.cuda.device_count()))
    join(backend, "device")
    _send_bare(rank, device)
    dist.barrier()
    for number, (layout, means) in enumerate(zip(layouts, wanted)):
        begin(layout)
        # Triton's interpreter is slow, so on the CPU only one rank uses it, in the first layout.
        got = _means(layout, "triton" if kind == "cuda" or rank == number == 0 else "torch", device)
        if (
            differing := (got.view(torch.int32) != means.view(torch.int32))
            .any(1)
            .nonzero()
            .tolist()
        ):
            text = f"{layout}: in step {differing[0][0] + 1}, rank {rank} has other means"
            print(f"{WRONG}{text} than with the C library over Gloo", flush=True)
            sys.exit(1)
        dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        how = f"for {_STEPS} steps on {backend} ({', '.join(layouts)})"
        print(f"{PASSED} {how}, to the same bits as with the C library over Gloo", flush=True)


def main(kind: str, backend: str) -> None:
    # Forks share the imports, which take most of the time. But CUDA does not survive a fork.
    start = "fork" if kind == "cpu" else "spawn"
    importlib.import_module("torch._dynamo")
    with tempfile.TemporaryDirectory() as folder:
        arguments = kind, backend, folder
        torch.multiprocessing.start_processes(_rank, arguments, RANKS, start_method=start)


if __name__ == "__main__":
    main(*sys.argv[1:])
