"""Which runs make up the study, and the file that keeps their results so that it can resume."""

from __future__ import annotations

import json
import time
from pathlib import Path

import torch

from .tasks import TASKS
from .train import Recipe, train


def _ours(name: str, seeds: int = 3, **options: object) -> Recipe:
    return Recipe({"compressor": name, **options}, seeds=seeds)


ONE_BIT = "OneBit(ef=True)"
SHORTER = "dense, a fifth fewer steps"
SGD_RECIPE = "OneBit(momentum=0.9)"
FOUR_BITS = 'Quantize(bits=4, exchange="sharded")'
SKETCH = "Sketch(100)"
PEER = "PyTorch's PowerSGD hook, rank 4"
LOCAL_10, LOCAL_30 = (f"OneBit(local_steps={steps})" for steps in (10, 30))
#: These show what the defaults of local steps were chosen from, and what coding costs in them.
_LOCAL_TRIALS = {
    "OneBit(local_steps=1)": _ours("onebit", 1, local_steps=1),
    "10 local steps, uncompressed": _ours("none", 1, local_steps=10),
    "30 local steps, uncompressed": _ours("none", 1, local_steps=30),
    "DiLoCo, 30 steps": _ours("none", 1, local_steps=30, outer_lr=0.7, outer_momentum=0.9),
    **{
        f"OneBit(local_steps=30, {name}={value})": _ours(
            "onebit", 1, local_steps=30, **{name: value}
        )
        for name, value in (("outer_lr", 0.8), ("outer_momentum", 0.3), ("warmup_steps", 40))
    },
    "Sketch(local_steps=30)": _ours("sketch", 1, local_steps=30),
}
_HALVES = {"wire_dtype": "bfloat16", "seeds": 1}
RECIPES = {
    "dense": Recipe(),
    "dense, Nesterov": Recipe(nesterov=True),
    SHORTER: Recipe(length=0.8, seeds=1),
    ONE_BIT: _ours("onebit"),
    SGD_RECIPE: _ours("onebit", momentum=0.9),
    "OneBit(rotate=False)": _ours("onebit", rotate=False),
    FOUR_BITS: _ours("quantize", seeds=1, bits=4, exchange="sharded"),
    SKETCH: _ours("sketch"),
    "TopK(0.01)": _ours("topk", k=0.01),
    "TopK(0.01, momentum=0.9)": _ours("topk", k=0.01, momentum=0.9),
    "PowerSGD(rank=4)": _ours("powersgd", rank=4),
    PEER: Recipe(hook_rank=4),
    LOCAL_10: _ours("onebit", local_steps=10),
    LOCAL_30: _ours("onebit", local_steps=30),
    **_LOCAL_TRIALS,
    # These send about as many bytes as the sketch does.
    "TopK(0.0125), 16 bits": _ours("topk", k=0.0125, exchange="sharded", **_HALVES),
    "RandomK(0.02), 16 bits": _ours("randomk", k=0.02, **_HALVES),
    **{f"PowerSGD({n}), 16 bits": _ours("powersgd", rank=n, **_HALVES) for n in (1, 2, 3)},
}


def _rivals(rank: int) -> list[str]:
    return ["TopK(0.0125), 16 bits", "RandomK(0.02), 16 bits", f"PowerSGD({rank}), 16 bits"]


_ONE_BIT = ["dense", ONE_BIT]
_LOCAL = [LOCAL_10, LOCAL_30]
# Local steps have one seed on these.
_SLOW = {("cnn", 4), ("text", 4), ("gpt", 4), ("gpt", 8)}
_NESTEROV = ["dense, Nesterov", SGD_RECIPE]
_OTHERS = ["OneBit(rotate=False)", "TopK(0.01)", "TopK(0.01, momentum=0.9)", "PowerSGD(rank=4)"]
#: Recipes by task and number of ranks.
STUDY = {
    ("mlp", 4): [*_ONE_BIT, SKETCH, *_rivals(3), *_NESTEROV, *_OTHERS, PEER, *_LOCAL],
    ("cnn", 4): [*_ONE_BIT, *_rivals(1), PEER, *_LOCAL],
    ("small", 2): [*_ONE_BIT, *_LOCAL],
    ("text", 2): [*_ONE_BIT, *_LOCAL],
    ("text", 4): [*_ONE_BIT, SKETCH, FOUR_BITS, *_rivals(1), *_LOCAL],
    ("text", 16): _ONE_BIT,
    ("gpt", 2): [*_ONE_BIT, SHORTER, *_LOCAL, *_LOCAL_TRIALS],
    ("gpt", 4): [*_ONE_BIT, SHORTER, SKETCH, FOUR_BITS, *_rivals(2), *_LOCAL],
    ("gpt", 8): ["dense", SHORTER, *_LOCAL],
    ("gpt", 16): [*_ONE_BIT, SHORTER],
    ("muon", 2): ["dense", *_LOCAL],
    ("llama", 2): [*_ONE_BIT, SHORTER, *_LOCAL],
    ("wide", 2): ["dense", LOCAL_30],
    ("wide", 4): _ONE_BIT,
    ("long", 2): [*_ONE_BIT, SHORTER, LOCAL_30],
}


class Results:
    """A line of JSON for each finished run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def run(self, task: str, ranks: int, recipe: str, seed: int, rate: float) -> dict[str, float]:
        if (
            recipe in ("dense", SHORTER) and TASKS[task].divides_batch
        ):  # Then the ranks make no difference.
            ranks = 1
        run = {"task": task, "ranks": ranks, "recipe": recipe, "seed": seed, "rate": rate}
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            if run.items() <= (found := json.loads(line)).items():
                return found
        started = time.monotonic()
        model, ratio = train(TASKS[task], RECIPES[recipe], ranks, seed, rate)
        with torch.no_grad():
            result = {**run, "score": round(TASKS[task].score(model), 4), "ratio": round(ratio, 2)}
        print(*result.values(), f"{time.monotonic() - started:.0f} s", sep="  ", flush=True)
        with self._path.open("a") as file:
            print(json.dumps(result), file=file)
        return result

    def dense_rate(self, task: str, ranks: int) -> float:
        """The rate that neither doubling nor halving improves on, for dense training on seed 0."""
        setting = TASKS[task]

        def badness(rate: float) -> float:
            return setting.badness(self.run(task, ranks, "dense", 0, rate)["score"])

        rate = setting.rate
        for factor in (2, 0.5) if setting.tuned else ():
            while badness(rate * factor) < badness(rate):
                rate *= factor
        return rate

    def seeds(self, task: str, ranks: int, recipe: str) -> list[dict[str, float]]:
        rate, count = self.dense_rate(task, ranks), min(RECIPES[recipe].seeds, TASKS[task].seeds)
        count = 1 if recipe in _LOCAL and (task, ranks) in _SLOW else count
        return [self.run(task, ranks, recipe, seed, rate) for seed in range(count)]
