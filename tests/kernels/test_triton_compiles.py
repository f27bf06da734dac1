"""Each kernel compiles for real GPUs, and only once."""

import json
import sys

import pytest

from hvd_compress.kernels.triton import programs
from tests.support import run

TARGETS = {"sm_80": "cuda 80 32", "sm_90": "cuda 90 32", "gfx942": "hip gfx942 64"}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_no_step_size_or_scale_compiles_it_again(target, tmp_path):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", *TARGETS[target].split()]
    done = run(command, 900, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path)
    report = json.loads(done.stdout.splitlines()[-1])
    launchable = {
        name
        for name, value in vars(programs).items()
        if getattr(getattr(value, "fn", None), "__module__", "") == programs.__name__
        and not name.startswith("_")
    }
    assert {kernel["name"] for kernel in report["kernels"]} == launchable
    assert report["again"] == 0
    for kernel in report["kernels"]:
        assert kernel["binary"] and not kernel["inexact"], kernel
        # A block that left its warp would take kilobytes, and a barrier at every stage.
        assert kernel["shared"] <= 128, kernel
