"""The saving that `stats()` claims for `OneBit()`, beside the one that a dense run shows.

python -m benchmarks.verdict [--layout 2x1] [--links 100/50 ...] [--models large ...] [--steps 5]

A link is MBIT/MILLISECONDS of round trip between hosts made of namespaces. 0 Mbit/s is unshaped.
Each model runs under DDP with and without a slow rank. It fails if any rank's claim is wrong.
"""

from __future__ import annotations

import argparse
import gc
import os
import subprocess
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from hvd_compress import OneBit
from hvd_compress.cli import hosts
from hvd_compress.stats import Stats
from hvd_compress.torch import attach

#: The width of four square layers, and the seconds that their backward pass waits, as for a GPU.
MODELS = {"tiny": (128, 0.0), "small": (256, 0.0), "large": (1024, 0.0), "busy": (1024, 0.4)}
LINKS = ("0/0", "1000/0", "100/0", "0/50", "100/50")
_UNTIMED, _SLOW_SECONDS = 3, 0.1
# Beyond their steps' own scatter, two runs of a job differ by this share and these seconds.
_NOISE, _NOISE_SECONDS = 0.05, 0.003


def train(
    name: str, slow: bool, steps: int, compression: OneBit | None
) -> tuple[np.ndarray, Stats]:
    """The seconds of each timed step, and the stats of those steps."""
    width, seconds = MODELS[name]
    layers = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(4)])
    for layer in layers if seconds else ():
        layer.weight.register_hook(lambda _: time.sleep(seconds / 4))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if compression:
        attach(compression, model, optimizer)
    stats, ends = (compression or OneBit()).stats, []
    for step in range(_UNTIMED + steps):
        if step == _UNTIMED:
            before, ends = stats(), [time.perf_counter()]
        time.sleep(_SLOW_SECONDS * (slow and dist.get_rank() == 1))
        optimizer.zero_grad()
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return np.diff(ends), stats(before)


def fault(dense: np.ndarray, ours: np.ndarray, least: float, most: float) -> str:
    """What is wrong with a claim to save from `least` to `most` seconds of these dense steps."""
    saved, error = dense.mean() - ours.mean(), np.hypot(dense.std(), ours.std()) / len(dense) ** 0.5
    noise = 2 * error + _NOISE * max(dense.mean(), ours.mean()) + _NOISE_SECONDS
    if saved < least - noise:
        return "TOO HIGH"
    return "TOO LOW" if saved > most + noise else ""


def compare(args: argparse.Namespace, name: str, slow: bool) -> bool:
    """Print a row for the rank that claims most, or one that is wrong. Say if all are right."""
    dense, _ = train(name, slow, args.steps, None)
    ours, stats = train(name, slow, args.steps, OneBit(threads=1))
    least, most = (seconds / stats.steps for seconds in stats.saved_range)
    rows: list = [None] * dist.get_world_size()
    own = fault(dense, ours, least, most), least, most, dense.mean(), ours.mean(), stats
    dist.all_gather_object(rows, own)
    wrong, least, most, dense, ours, stats = max(rows, key=lambda row: row[:2])
    if dist.get_rank() == 0:
        times = dense, ours, dense - ours, stats.saved_seconds / stats.steps, least, most
        found = f"{1000 * stats.link_gbit:.0f}/{1000 * stats.round_trip_seconds:.1f}"
        show(args.links[0], found, name, "slow" * slow, *(f"{1000 * t:.1f}" for t in times), wrong)
        if args.verbose:
            print(stats.verdict, flush=True)
    return not wrong


def show(*cells: str) -> None:
    print("".join(f"{cell:>11}" for cell in cells).rstrip(), flush=True)


def link(text: str) -> str:
    mbit, milliseconds = map(int, text.split("/"))
    return f"{mbit}/{milliseconds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", type=hosts.Layout.parse, default="2x1")
    parser.add_argument("--links", type=link, nargs="+", default=LINKS)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--verbose", action="store_true", help="print each verdict")
    args = parser.parse_args()
    if args.steps < 1 or len(args.layout.sizes) < 2:
        parser.error("it needs at least 1 step, and a layout of several hosts such as 2x1")
    if "RANK" in os.environ:
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        right = [compare(args, name, slow) for name in args.models for slow in (False, True)]
        dist.barrier()
        gc.collect()  # The models hold the group, whose threads must end before Python does.
        dist.destroy_process_group()
        sys.exit(not all(right))
    print("Times are milliseconds a step.")
    show("link", "found", "model", "rank 1", "dense", "onebit", "saved", "claimed", "least", "most")
    statuses = []
    for each in args.links:
        mbit, milliseconds = map(int, each.split("/"))
        arguments = ["-m", "benchmarks.verdict", *sys.argv[1:], "--links", each]
        how = args.layout, arguments, "torch", mbit * 10**6
        statuses.append(subprocess.run(hosts.command(*how, rtt=milliseconds / 1000)).returncode)
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
