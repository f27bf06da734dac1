"""The study's table and plot."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from .study import RECIPES, SHORTER
from .tasks import TASKS

#: The runs of each seed, by task and number of ranks, and by recipe.
Runs = Mapping[tuple[str, int], Mapping[str, list[dict[str, float]]]]


def _mean(runs: list[dict[str, float]], field: str = "score") -> float:
    return statistics.mean(run[field] for run in runs)


def _gap(task: str, recipes: Mapping[str, list[dict[str, float]]], recipe: str) -> float:
    """Against dense with the same update rule and seeds, in points or per cent of loss."""
    own = recipes[recipe]
    ours, dense = _mean(own), _mean(recipes[RECIPES[recipe].baseline][: len(own)])
    return ours - dense if TASKS[task].metric == "accuracy" else 100 * (ours / dense - 1)


def _extra_steps(recipes: Mapping[str, list[dict[str, float]]], recipe: str) -> str:
    """To reach dense's loss, if that falls with the logarithm of a run's length as dense's does."""
    if SHORTER not in recipes or recipe.startswith("dense"):
        return ""
    own, shorter, dense = recipes[recipe], recipes[SHORTER], recipes["dense"]
    gap = _mean(own) - _mean(dense[: len(own)])
    slope = (_mean(shorter) - _mean(dense[: len(shorter)])) / -math.log(RECIPES[SHORTER].length)
    return f"{math.exp(gap / slope) - 1:+.0%}" if 0 < slope > gap else ""


def table(runs: Runs) -> str:
    lines = []
    for metric, digits, unit in (("accuracy", 2, ""), ("loss", 3, "%")):
        columns = f"Ratio | Mean {metric} | Range | Against dense | Extra steps"
        lines += [f"| Task | Ranks | Recipe | {columns} |", "|---|--:|---|--:|--:|--:|--:|--:|"]
        for (task, ranks), recipes in sorted(
            runs.items(), key=lambda r: list(TASKS).index(r[0][0])
        ):
            for number, (recipe, own) in enumerate(recipes.items()):
                if TASKS[task].metric != metric:
                    continue
                scores = sorted(f"{run['score']:.{digits}f}" for run in own)
                dense = recipe.startswith("dense")
                cells = (
                    *(("", "") if number else (TASKS[task].title, str(ranks))),
                    re.sub(r"^\w+\(.*\)", r"`\g<0>`", recipe),
                    "" if dense else f"{_mean(own, 'ratio'):.1f}",
                    f"{_mean(own):.{digits}f}",
                    f"{scores[0]} to {scores[-1]}" if len(own) > 1 else "one seed",
                    "" if dense else f"{_gap(task, recipes, recipe):+.2f}{unit}",
                    _extra_steps(recipes, recipe),
                )
                lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    shown = [task for task in ("mlp", "gpt") if (task, 4) in runs]
    figure = Figure((11, 4.6), layout="constrained")
    for column, task in enumerate(shown):
        axes = figure.add_subplot(1, len(shown), column + 1)
        for recipe, own in runs[task, 4].items():
            if recipe == SHORTER or "local_steps" in (RECIPES[recipe].config or {}):
                continue
            mean, scores = _mean(own), [run["score"] for run in own]
            spread = [[mean - min(scores)], [max(scores) - mean]]
            number = list(RECIPES).index(recipe)
            style = {"fmt": "os^"[number % 3], "color": f"C{number % 10}", "capsize": 3}
            axes.errorbar(100 / _mean(own, "ratio"), mean, spread, label=recipe, **style)
        axes.set(xscale="log", xlabel="bytes, in % of dense", ylabel=TASKS[task].metric)
        axes.set_title(f"{TASKS[task].title}, 4 ranks")
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=90)
