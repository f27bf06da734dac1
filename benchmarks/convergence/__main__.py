"""Run what the results file lacks, then print all results and write the plot of docs/choosing.md.

python -m benchmarks.convergence [--tasks mlp text] [--results FILE]
python -m benchmarks.convergence --timed 100mbit 1gbit      Time to a fixed loss, on 2 ranks.
"""

import argparse
import os
from pathlib import Path

import torch

from hvd_compress.cli import launch, links

from . import report
from .study import STUDY, Results
from .tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
parser.add_argument("--plot", type=Path, default=Path("docs/quality.png"))
parser.add_argument("--timed", nargs="+", metavar="LINK", type=links.name_of)
args = parser.parse_args()

if args.timed:
    names = [name for name in args.tasks if TASKS[name].divides_batch]
    for name in names:  # This fills the cache, since the ranks have no way out.
        TASKS[name].model(), TASKS[name].corpus
    os.environ["HF_HUB_OFFLINE"] = "1"
    for link in args.timed:
        launch.run_ranks(2, ["-m", f"{__package__}.timed", link, *names], link).check_returncode()
    raise SystemExit
torch.set_num_threads(1)
results = Results(args.results)
runs = {
    (task, ranks): {recipe: results.seeds(task, ranks, recipe) for recipe in recipes}
    for (task, ranks), recipes in STUDY.items()
    if task in args.tasks
}
print(report.table(runs))
report.plot(runs, args.plot)
