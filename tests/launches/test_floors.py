"""A short set of launches on the oldest releases that pyproject.toml admits."""

import functools

from tests.support import assert_learns_digits, on_hosts, torchrun

from .runner import cases, run_cases
from .stacks import stack

TRAINERS = "lossless or logs_and_resumes or evaluate or format_1"
FSDP = (
    "lossless or mixed_precision or accumulation or streams or overflow or different_weights or "
    "divide_factor or reset or hooks_that or unknown_fsdp or two_ranks or stages or "
    "only_the_exchange or in_the_backward_pass or (batches and QUEUE)"
)


def test_the_trainers(tmp_path):
    launch = functools.partial(torchrun, 2, **stack("floors"))
    run_cases(launch, 2, ["--noconftest", *cases("trainers"), "-k", TRAINERS], tmp_path)


def test_fsdp(tmp_path):
    launch = functools.partial(on_hosts, "2x2", launcher="torch", **stack("floors"))
    run_cases(launch, 4, ["--noconftest", *cases("fsdp dcp overlap"), "-k", FSDP], tmp_path)


def test_lightning_on_the_oldest_torch(tmp_path):
    assert_learns_digits(2, "lightning", 80, cwd=tmp_path, **stack("legacy"))
