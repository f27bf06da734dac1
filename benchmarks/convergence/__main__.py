"""Run what the results file lacks, then print the table and write the plot of docs/choosing.md.

python -m benchmarks.convergence [--tasks mlp text] [--results FILE]
python -m benchmarks.convergence --timed      Time to a fixed quality, at 1 Gbit/s.
"""

import argparse
from pathlib import Path

import torch

from hvd_compress.cli import launch

from . import report
from .study import STUDY, Results
from .tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
parser.add_argument("--plot", type=Path, default=Path("docs/quality.png"))
parser.add_argument("--timed", action="store_true")
args = parser.parse_args()

if args.timed:
    raise SystemExit(launch.run_ranks(2, ["-m", f"{__package__}.timed"], "1gbit").returncode)
torch.set_num_threads(1)
results = Results(args.results)
runs = {
    (task, ranks): {recipe: results.seeds(task, ranks, recipe) for recipe in recipes}
    for (task, ranks), recipes in STUDY.items()
    if task in args.tasks
}
print(report.table(runs))
report.plot(runs, args.plot)
