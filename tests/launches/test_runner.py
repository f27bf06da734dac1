"""A case that fails, on any ranks and in any way, hides no other."""

import functools
import sys

import pytest

from tests.support import run, torchrun

from .runner import run_cases

CASES = """
import os, pathlib, torch.distributed as dist
dist.init_process_group("gloo")

def note(name):
    dist.barrier()
    with open(pathlib.Path(__file__).with_name(f"ran-{dist.get_rank()}"), "a") as file:
        print(name, file=file)
    dist.barrier()

def test_first():
    note("first")

def test_wrong():
    assert dist.get_rank() == 0, "a wrong value"
    dist.barrier()

def test_crash():
    dist.barrier()
    os._exit(3)

def test_last():
    note("last")
"""


def test_all_failures_are_reported_and_the_other_cases_run_once(tmp_path):
    (tmp_path / "cases.py").write_text(CASES)
    with pytest.raises(pytest.fail.Exception) as caught:
        run_cases(functools.partial(torchrun, 2), 2, [tmp_path / "cases.py"], tmp_path)
    caught.match(r"^2 cases passed, and these failed: \S*test_wrong, \S*test_crash\n")
    caught.match(r"(?s)a wrong value.*It crashed or hung")
    assert [(tmp_path / f"ran-{rank}").read_text() for rank in (0, 1)] == ["first\nlast\n"] * 2


@pytest.mark.parametrize(
    "text",
    ["", "import absent", "import pytest\ndef test_it(): pytest.skip()"],
    ids=["empty", "broken", "skipped"],
)
def test_a_launch_that_runs_no_case_fails(text, tmp_path):
    (tmp_path / "cases.py").write_text(text)

    def alone(*arguments, **how):
        return run([sys.executable, *arguments], **how)

    with pytest.raises(pytest.fail.Exception, match=r"0 cases passed.*the launch itself"):
        run_cases(alone, 1, [tmp_path / "cases.py"], tmp_path)
