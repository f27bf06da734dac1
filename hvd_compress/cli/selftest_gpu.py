"""What `doctor --gpu` trains: `python -m hvd_compress.cli.selftest_gpu cuda`.

Two ranks of DDP train one model with the Triton kernels and again with the C library. NCCL allows
one rank a GPU, so ranks that share one use Gloo.
"""

from __future__ import annotations

import os
import sys
import tempfile

import torch
import torch.distributed as dist

from ..compressors import OneBit
from ..torch import ddp_hook

PASSED = "2 ranks trained"
_STEPS, _WIDTH = 5, 64


def _train(back_end: str, device: torch.device) -> tuple[torch.Tensor, list[float]]:
    os.environ["HVD_COMPRESS_BACKEND"] = back_end
    torch.manual_seed(0)
    layers = torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh(), torch.nn.Linear(_WIDTH, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    compression = OneBit(ef=True, momentum=0.5, exchange="sharded", min_bytes=1024)
    model.register_comm_hook(*ddp_hook(compression, model, optimizer))
    torch.manual_seed(1 + dist.get_rank())
    x, losses = torch.randn(256, _WIDTH).to(device), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), losses


def _rank(rank: int, kind: str, folder: str) -> None:
    apart = kind == "cuda" and torch.cuda.device_count() > 1
    device, backend = torch.device(kind), "nccl" if apart else "gloo"
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device(kind, rank * apart))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    (weights, losses), (wanted, _) = _train("triton", device), _train("host", device)
    dist.broadcast(first := weights.clone(), 0)
    dist.destroy_process_group()
    if not (weights.equal(wanted) and weights.equal(first)):
        raise RuntimeError("the weights differ between the ranks, or from the C library's")
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"the loss has not fallen: {losses}")
    if rank == 0:
        print(f"{PASSED} for {_STEPS} steps on {backend}, to the same bits as with the C library")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_rank, (sys.argv[1], scratch), nprocs=2)
