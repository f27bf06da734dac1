"""Which runs make up the study, and the file that keeps their results so that it can resume."""

from __future__ import annotations

import json
import time
from pathlib import Path

import torch

from .tasks import TASKS
from .train import Recipe, train

SGD_RECIPE = 'OneBit(momentum=0.9, exchange="sharded")'
SAFE_RECIPE = 'Quantize(bits=4, exchange="sharded")'
STRONG_RECIPE = 'OneBit(exchange="sharded")'
ON_HOSTS = "OneBit(ef=True) on 2 hosts of 8"
PEER = "PyTorch's PowerSGD hook, rank 4"
RECIPES = {
    "dense": Recipe(),
    "dense, Nesterov": Recipe(nesterov=True),
    "OneBit(ef=True)": Recipe({"compressor": "onebit", "ef": True}),
    "OneBit(rotate=False)": Recipe({"compressor": "onebit", "rotate": False}),
    SGD_RECIPE: Recipe({"compressor": "onebit", "momentum": 0.9, "exchange": "sharded"}),
    SAFE_RECIPE: Recipe({"compressor": "quantize", "bits": 4, "exchange": "sharded"}),
    STRONG_RECIPE: Recipe({"compressor": "onebit", "exchange": "sharded"}),
    "TopK(0.01)": Recipe({"compressor": "topk", "k": 0.01}),
    "TopK(0.01, momentum=0.9)": Recipe({"compressor": "topk", "k": 0.01, "momentum": 0.9}),
    "PowerSGD(rank=4)": Recipe({"compressor": "powersgd", "rank": 4}),
    PEER: Recipe(hook_rank=4),
    ON_HOSTS: Recipe({"compressor": "onebit", "ef": True}, hosts=2),
}
_SGD = ["dense", "OneBit(ef=True)", "dense, Nesterov", SGD_RECIPE]
_ADAMW = ["dense", SAFE_RECIPE, STRONG_RECIPE]
_OTHERS = ["OneBit(rotate=False)", "TopK(0.01)", "TopK(0.01, momentum=0.9)", "PowerSGD(rank=4)"]
#: Recipes by task and number of ranks. Above 4 ranks every flat 1-bit exchange is sharded.
STUDY = {
    ("text", 4): [*_ADAMW, PEER, "OneBit(rotate=False)"],
    ("mlp", 4): [*_SGD, *_OTHERS, PEER],
    ("mlp", 16): [*_SGD, ON_HOSTS, PEER],
    ("text", 16): [*_ADAMW, ON_HOSTS],
    ("cnn", 4): [*_SGD, PEER],
    ("distilgpt2", 4): [*_ADAMW, PEER],
    ("cnn", 16): _SGD,
    ("small", 2): ["dense", "OneBit(ef=True)"],
}


class Results:
    """A line of JSON for each finished run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def run(self, task: str, ranks: int, recipe: str, seed: int, rate: float) -> dict[str, float]:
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

    def tuned(self, task: str, ranks: int, recipe: str) -> list[dict[str, float]]:
        """A run for each seed, at the rate that neither doubling nor halving improves on seed 0."""
        setting = TASKS[task]

        def badness(rate: float) -> float:
            return setting.badness(self.run(task, ranks, recipe, 0, rate)["score"])

        rate = setting.rate
        for factor in (2, 0.5) if setting.tuned else ():
            while badness(rate * factor) < badness(rate):
                rate *= factor
        return [self.run(task, ranks, recipe, seed, rate) for seed in range(setting.seeds)]
