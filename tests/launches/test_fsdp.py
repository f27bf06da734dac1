"""Runs `attach` on 2 hosts of 2 ranks, and its example under torchrun. Neither has Horovod."""

import os
import re

import pytest

from tests.support import ROOT, on_hosts, torchrun


@pytest.fixture
def env(tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": 1}


def test_cases(env):
    # After one rank fails the others are out of step, so the first failure ends the launch.
    options = "-x -q --tb=short --disable-warnings -p no:cacheprovider -p no:xdist -o addopts="
    arguments = "-m", "pytest", "--noconftest", *options.split(), "tests/ranks/cases_fsdp.py"
    env["TRITON_INTERPRET"] = 1  # The mesh is on the CPU, even where there is a GPU.
    done = on_hosts("2x2", *arguments, launcher="torch", timeout=600, **env)
    assert len(re.findall(r"\d+ passed", done.stdout)) == 4


def test_the_example_learns_the_digits(env):
    done = torchrun(4, ROOT / "examples" / "train_fsdp.py", "--epochs", 2, **env)
    accuracy, ratio = re.search(r"accuracy ([\d.]+)%.* ([\d.]+) times", done.stdout).groups()
    assert float(accuracy) > 85 and float(ratio) > 25
