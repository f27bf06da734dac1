"""Time to a fixed quality on real Horovod, which also checks the in-process transport."""

from __future__ import annotations

import time

import horovod.torch as hvd
import torch

import hvd_compress

from .study import RECIPES, SAFE_RECIPE, SGD_RECIPE, STRONG_RECIPE
from .tasks import TASKS
from .train import fit, train

#: The score to reach, and the recipes. All train at their task's own rate.
RACES = {
    "mlp": (85.0, ["dense", "OneBit(ef=True)", SGD_RECIPE]),
    "text": (2.1, ["dense", SAFE_RECIPE, STRONG_RECIPE]),
}
_SCORE_EVERY = 25


def race(name: str, label: str, goal: float) -> torch.nn.Module:
    task, recipe = TASKS[name], RECIPES[label]
    torch.manual_seed(0)
    model = task.model()
    compression = hvd.Compression.none
    if recipe.config:
        compression = hvd_compress.from_config({**recipe.config, "min_bytes": task.min_bytes})
    plain = recipe.optimizer(task, model, task.rate)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression)
    spent, started, reached = 0.0, time.perf_counter(), ""

    def backward(step: int) -> None:
        nonlocal spent, started, reached
        if step % _SCORE_EVERY == 0 and not reached:  # The clock stops for scoring.
            spent += time.perf_counter() - started if step else 0
            with torch.no_grad():
                good = task.badness(task.score(model)) <= task.badness(goal)
            reached = hvd.broadcast_object(good * f"after {step} steps and {spent:.1f} s")
            started = time.perf_counter()
        task.loss(model, *task.batch(0, step, hvd.rank())).backward()

    fit(task, optimizer, backward, task.steps[hvd.size()], task.rate)
    if hvd.rank() == 0:
        with torch.no_grad():
            result = (
                f"{task.metric} {goal} {reached or 'never'}, {task.score(model):.3f} at the end"
            )
        print(f"{task.title}, {label}: {result}", flush=True)
    return model


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    models = {
        (name, label): race(name, label, goal)
        for name, (goal, labels) in RACES.items()
        for label in labels
    }
    twin, _ = train(TASKS["mlp"], RECIPES[SGD_RECIPE], hvd.size(), 0, TASKS["mlp"].rate)
    if not all(map(torch.equal, twin.parameters(), models["mlp", SGD_RECIPE].parameters())):
        raise SystemExit("The in-process run and the one on Horovod differ.")
    if hvd.rank() == 0:
        print("The in-process run ends with the same bits as the one on Horovod.")


if __name__ == "__main__":
    main()
