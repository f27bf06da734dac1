"""Runs `attach` on 2 hosts of 2 ranks, and its example under torchrun. Neither has Horovod."""

import functools
import os

import pytest

from tests.support import ROOT, assert_learns_digits, on_hosts

from .runner import cases, run_cases


@pytest.fixture
def env(tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "OMP_NUM_THREADS": 1}


def test_cases(env, tmp_path):
    env["TRITON_INTERPRET"] = 1  # The mesh is on the CPU, even where there is a GPU.
    launch = functools.partial(on_hosts, "2x2", launcher="torch", **env)
    run_cases(launch, 4, ["--noconftest", *cases("fsdp fsdp_loops meshes dcp overlap")], tmp_path)


def test_the_example_learns_the_digits(env):
    assert_learns_digits(4, "fsdp", 85, **env)
