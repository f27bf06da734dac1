"""A long run on 4 ranks with overflows, and with kills that it resumes from.

python -m benchmarks.soak [--steps 10000]
"""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import hvd_compress
from examples import image_data
from hvd_compress.cli import launch

_RANKS, _KILLS, _SAVES, _OVERFLOW_EVERY = 4, 3, 20, 97
_MOST_GROWTH = 5e6


def _live_memory() -> int:
    """Resident bytes, without the freed pages that glibc keeps, which vary by several megabytes."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def train(folder: Path, steps: int, kill_at: int) -> None:
    import horovod.torch as hvd
    import torch
    from torch import nn

    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    known, held_out = image_data.load()
    images, labels = map(torch.from_numpy, image_data.shard(known, hvd.rank(), hvd.size()))
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    scaler = torch.amp.GradScaler("cpu", growth_interval=80)
    compression = hvd_compress.OneBit(momentum=0.9, exchange="sharded", loss_scale=scaler)
    plain = torch.optim.SGD(model.parameters(), 0.02)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression)
    first = max((int(path.stem) for path in folder.glob("*.pt")), default=0)
    if first:
        for part, state in zip((model, scaler), torch.load(folder / f"{first}.pt")):
            part.load_state_dict(state)
        hvd_compress.load(compression, folder / f"{first}.hvdc")

    memory = []
    for step in range(first + 1, steps + 1):
        batch = torch.randint(len(labels), (32,), generator=torch.manual_seed(step))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        overflows = step % _OVERFLOW_EVERY == 0 and hvd.rank() == step % hvd.size()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if step == kill_at and hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        if step % (steps // _SAVES) and step < steps:
            continue
        hvd_compress.save(compression, folder / f"{step}.hvdc")
        if hvd.rank() == 0:
            torch.save([model.state_dict(), scaler.state_dict()], folder / f"{step}.pt")
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        equal = len(set(hvd.allgather_object(weights))) == 1
        finite = compression.state_dict()["tensors"]["0.weight"]["step"]
        right = model(torch.from_numpy(held_out[0])).argmax(1).numpy() == held_out[1]
        memory.append(max(hvd.allgather_object(_live_memory())))
        sound = equal and memory[-1] - memory[0] < _MOST_GROWTH
        sound = sound and finite == step - step // _OVERFLOW_EVERY
        if hvd.rank() == 0:
            print(
                f"step {step}: {'sound' if sound else 'FAULT'}, ranks equal {equal}, "
                f"{step - finite} skipped, {memory[-1] / 1e6:.1f} MB, accuracy {right.mean():.1%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rank-arguments", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_arguments:
        return train(Path(args.rank_arguments[0]), args.steps, int(args.rank_arguments[1]))
    with tempfile.TemporaryDirectory() as folder:
        for leg in range(1, _KILLS + 2):
            kill_at = args.steps * leg // (_KILLS + 1) + 7  # The last lies past the end.
            own = ["--steps", str(args.steps), "--rank-arguments", folder, str(kill_at)]
            how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            done = launch.run_ranks(_RANKS, ["-m", "benchmarks.soak", *own], None, 3600, **how)
            reports = [line for line in done.stdout.splitlines() if ">:step " in line]
            print(*reports, sep="\n", flush=True)
            if not reports or "FAULT" in done.stdout or bool(done.returncode) != (leg <= _KILLS):
                sys.exit(done.stdout)
    print(f"{args.steps} steps and {_KILLS} kills: the ranks stayed equal and memory flat.")


if __name__ == "__main__":
    main()
