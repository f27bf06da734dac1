"""Runs tests/ranks on real Horovod, with many cases in each launch."""

import re

import pytest

from tests.support import horovodrun

from .stacks import stack

TORCH = "common examples docs adam ddp loops steps torch triton"
LAUNCHES = [
    ("current", "tensorflow", 2, "common examples docs keras tensorflow"),
    ("current", "torch", 2, TORCH),
    ("current", "tensorflow", 3, "common examples"),
    ("current", "torch", 3, TORCH),
    ("legacy", "tensorflow", 2, "common keras tensorflow"),
    ("legacy", "torch", 2, "common adam ddp loops steps torch"),
    ("tf-keras", "tensorflow", 2, "keras"),
    *(("current", name, ranks, "common") for name in ("torch", "tensorflow") for ranks in (1, 4)),
]


def arguments_for(files):
    # After one rank fails the others are out of step, so the first failure ends the launch.
    options = "-x -q --tb=short --disable-warnings -p no:cacheprovider -p no:xdist -o addopts="
    paths = [f"tests/ranks/cases_{file}.py" for file in files.split()]
    options += " -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true"
    return "-m", "pytest", *options.split(), *paths


@pytest.mark.parametrize(
    ("name", "framework", "ranks", "files"),
    LAUNCHES,
    ids=["-".join(map(str, launch[:3])) for launch in LAUNCHES],
)
def test_cases(name, framework, ranks, files):
    env = {"CASES_FRAMEWORK": framework, "HOROVOD_DYNAMIC_PROCESS_SETS": int(ranks == 4)}
    if framework == "tensorflow" and (name, ranks) != ("current", 2):  # Tracing is slow.
        env["CASES_ROUTES"] = "graph-keras" if name == "legacy" else "tape graph-keras"
    done = horovodrun(ranks, *arguments_for(files), timeout=900, **env, **stack(name))
    assert len(re.findall(r"\d+ passed", done.stdout)) == ranks
