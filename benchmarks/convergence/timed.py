"""Time to a fixed loss on real Horovod, which also checks the in-process transport."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
import time

import horovod.torch as hvd
import torch

import hvd_compress

from .study import ONE_BIT, RECIPES, SKETCH
from .tasks import TASKS, Task
from .train import fit, train

#: The held-out loss to reach, and the steps between two looks at it.
RACES = {"gpt": (3.8, 20), "distilgpt2": (4.6, 2)}
_TWIN_STEPS = 10


class _Reached(Exception):
    pass


def race(task: Task, label: str, goal: float, every: int) -> tuple[torch.nn.Module, str]:
    recipe = RECIPES[label]
    torch.manual_seed(0)
    model = task.model()
    compression = hvd.Compression.none
    if recipe.config:
        compression = hvd_compress.from_config({**recipe.config, "min_bytes": task.min_bytes})
    (plain,) = recipe.optimizers(task, model, task.rate)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression)
    spent, result, started = 0.0, "never", time.perf_counter()

    def backward(step: int) -> None:
        nonlocal spent, result, started
        if step % every == 0:  # The clock stops for scoring.
            spent += time.perf_counter() - started if step else 0
            with torch.no_grad():
                if hvd.broadcast_object(step and task.score(model) <= goal):
                    result = f"after {step} steps and {spent:.1f} s"
                    raise _Reached
            started = time.perf_counter()
        task.loss(model, *task.batch(0, step, hvd.rank(), hvd.size())).backward()
        optimizer.synchronize()

    with contextlib.suppress(_Reached), optimizer.skip_synchronize():
        fit(task, [optimizer], backward, task.steps[hvd.size()], task.rate)
    return model, result


def check_transport() -> None:
    task = copy.copy(TASKS["gpt"])
    task.steps = {hvd.size(): _TWIN_STEPS}
    real, _ = race(task, ONE_BIT, -math.inf, _TWIN_STEPS)
    twin, _ = train(task, RECIPES[ONE_BIT], hvd.size(), 0, task.rate)
    if not all(map(torch.equal, twin.parameters(), real.parameters())):
        raise SystemExit("The in-process run and the one on Horovod differ.")


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    check_transport()
    link, *names = sys.argv[1:]
    for name in names:
        for label in ("dense", ONE_BIT, SKETCH):
            _, result = race(TASKS[name], label, *RACES[name])
            if hvd.rank() == 0:
                print(f"{link}, {name}, {label}: loss {RACES[name][0]} {result}", flush=True)


if __name__ == "__main__":
    main()
