"""A long run on 4 ranks with overflows, and with kills that it resumes from.

python -m benchmarks.soak [--steps 10000] [--kills 3] [--fsdp]
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import hvd_compress
from examples import image_data
from hvd_compress.cli import launch
from hvd_compress.torch import attach

_RANKS, _SAVES, _OVERFLOW_EVERY = 4, 20, 97
_MOST_GROWTH = 5e6


def _live_memory() -> int:
    """Resident bytes, without the freed pages that glibc keeps, which vary by several megabytes."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


class _Horovod:
    def __init__(self) -> None:
        import horovod.torch as hvd

        hvd.init()
        self._hvd, self.rank, self.gather = hvd, hvd.rank(), hvd.allgather_object

    def distribute(self, model: nn.Module, compression: hvd_compress.Compressor) -> Any:
        plain = torch.optim.SGD(model.parameters(), 0.02)
        return self._hvd.DistributedOptimizer(plain, model.named_parameters(), compression)


class _Fsdp:
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        self.rank = dist.get_rank()

    def gather(self, value: object) -> list[Any]:
        dist.all_gather_object(values := [None] * _RANKS, value)
        return values

    def distribute(self, model: nn.Module, compression: hvd_compress.Compressor) -> Any:
        mesh = init_device_mesh("cpu", (2, _RANKS // 2), mesh_dim_names=("replicate", "shard"))
        attach(compression, fully_shard(model, mesh=mesh))
        return torch.optim.SGD(model.parameters(), 0.02)


def train(job: _Horovod | _Fsdp, folder: Path, steps: int, kill_at: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    known, held_out = image_data.load()
    images, labels = map(torch.from_numpy, image_data.shard(known, job.rank, _RANKS))
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    whole, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", growth_interval=80)
    compression = hvd_compress.OneBit(momentum=0.9, exchange="sharded")
    first = max((int(path.stem) for path in folder.glob("*.pt")), default=0)
    if first:
        for part, state in zip((model, scaler), torch.load(folder / f"{first}.pt")):
            part.load_state_dict(state)
    optimizer = job.distribute(model, compression)
    if first:
        hvd_compress.load(compression, folder / f"{first}.hvdc")

    memory = []
    for step in range(first + 1, steps + 1):
        batch = torch.randint(len(labels), (32,), generator=torch.manual_seed(step))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        overflows = step % _OVERFLOW_EVERY == 0 and job.rank == step % _RANKS
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if step == kill_at and job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        scaler.step(optimizer)
        scaler.update()
        if step % (steps // _SAVES) and step < steps:
            continue
        hvd_compress.save(compression, folder / f"{step}.hvdc")
        parts = model.state_dict().items()
        whole.load_state_dict(
            {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in parts}
        )
        if job.rank == 0:
            torch.save([whole.state_dict(), scaler.state_dict()], folder / f"{step}.pt")
        weights = b"".join(p.detach().numpy().tobytes() for p in whole.parameters())
        equal = len(set(job.gather(weights))) == 1
        finite = compression.state_dict()["tensors"]["0.weight"]["step"]
        right = whole(torch.from_numpy(held_out[0])).argmax(1).numpy() == held_out[1]
        memory.append(max(job.gather(_live_memory())))
        sound = equal and memory[-1] - memory[0] < _MOST_GROWTH
        sound = sound and finite == step - step // _OVERFLOW_EVERY
        if job.rank == 0:
            print(
                f"step {step}: {'sound' if sound else 'FAULT'}, ranks equal {equal}, "
                f"{step - finite} skipped, {memory[-1] / 1e6:.1f} MB, accuracy {right.mean():.1%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--fsdp", action="store_true", help="on a mesh of 2 by 2, not Horovod")
    parser.add_argument("--rank-arguments", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_arguments:
        job = _Fsdp() if args.fsdp else _Horovod()
        return train(job, Path(args.rank_arguments[0]), args.steps, int(args.rank_arguments[1]))
    with tempfile.TemporaryDirectory() as folder:
        for leg in range(1, args.kills + 2):
            kill_at = args.steps * leg // (args.kills + 1) + 7  # The last lies past the end.
            own = [*sys.argv[1:], "--rank-arguments", folder, str(kill_at)]
            how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            done = launch.run_ranks(
                _RANKS, ["-m", "benchmarks.soak", *own], None, 3600, not args.fsdp, **how
            )
            reports = [line for line in done.stdout.splitlines() if "skipped" in line]
            print(*reports, sep="\n", flush=True)
            if (
                not reports
                or "FAULT" in done.stdout
                or bool(done.returncode) != (leg <= args.kills)
            ):
                sys.exit(done.stdout)
    print(f"{args.steps} steps and {args.kills} kills: the ranks stayed equal and memory flat.")


if __name__ == "__main__":
    main()
