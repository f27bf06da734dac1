"""Bytes at the link and time to a fixed loss between two sites, with local steps and their peers.

python -m benchmarks.sites [--link 100mbit] [--rtt 50ms] [--methods ...]
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from hvd_compress.cli import hosts, launch, links
from hvd_compress.compressors import named
from hvd_compress.torch import attach

from .convergence.tasks import TASKS
from .convergence.train import Recipe, fit

TASK, GOAL, EVERY = TASKS["gpt"], 3.8, 30
PEER = "PostLocalSGDOptimizer"
#: The last is DiLoCo's recipe.
METHODS = [
    *("dense", "onebit", "onebit,local_steps=10", "onebit,local_steps=30", PEER),
    "none,local_steps=30,outer_lr=0.7,outer_momentum=0.9",
]


class _Reached(Exception):
    pass


def distribute(method: str) -> tuple[DistributedDataParallel, Any]:
    torch.manual_seed(0)
    model = DistributedDataParallel(TASK.model())
    (optimizer,) = Recipe().optimizers(TASK, model, TASK.rate)
    if method == PEER:
        own, _ = dist.new_subgroups(1)
        state = post_localSGD_hook.PostLocalSGDState(None, own, start_localSGD_iter=0)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        # It first averages in the step after its warm-up.
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(EVERY, EVERY - 1))
    elif method != "dense":
        attach(named(method), model)
    return model, optimizer


def race(method: str) -> str:
    """The bytes leave out the first round, which has the set-up's too."""
    (model, optimizer), steps = distribute(method), TASK.steps[2]
    marks: list[tuple[int, float, int, float]] = []
    spent, sent, started, before = 0.0, 0, time.perf_counter(), 0

    def backward(step: int) -> None:
        nonlocal spent, sent, started, before
        if step and step % EVERY == 0:  # The clock and the count stop for scoring.
            spent += time.perf_counter() - started
            time.sleep(0.5)
            sent += (hosts.link_bytes() - before) * (step > EVERY)
            with torch.no_grad():
                dist.broadcast(loss := torch.tensor(TASK.score(model.module)), 0)
            marks.append((step, spent, sent, float(loss)))
            if loss <= GOAL or step + EVERY >= steps:
                raise _Reached
            dist.barrier()
            started, before = time.perf_counter(), hosts.link_bytes()
        TASK.loss(model, *TASK.batch(0, step, dist.get_rank(), 2)).backward()

    with contextlib.suppress(_Reached):
        fit(TASK, [optimizer], backward, steps, TASK.rate)
    step, spent, sent, loss = marks[-1]
    return f"| {method} | {sent / (step - EVERY) / 1000:.1f} | {loss:.3f} | {step} | {spent:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=links.name_of, default="100mbit")
    parser.add_argument("--rtt", type=links.rtt_seconds, default="50ms")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    args = parser.parse_args()
    if not launch.is_a_rank():
        how = ["-m", __spec__.name, *sys.argv[1:]], args.link
        done = launch.run_ranks(hosts.Layout.parse("2x1"), *how, horovod=False, rtt=args.rtt)
        sys.exit(done.returncode)
    dist.init_process_group("gloo")
    lines = ["| Method | kB a step | Loss | Steps | Seconds |", "|---|--:|--:|--:|--:|"]
    for line in (*lines, *map(race, args.methods)):
        if dist.get_rank() == 0:
            print(line)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
