"""Local steps on hosts with latency, and under `hvd-compress run`."""

import functools
import re

import pytest

from hvd_compress.cli.hosts import Layout
from tests.support import on_hosts, torchrun

from .runner import cases, run_cases
from .stacks import stack
from .test_run import JOB, said

_MAIN = "train_alone or may_skip"
#: Horovod's launches have DDP too, on unequal hosts.
LAUNCHES = [
    ("current", "torch", "2x2", "not every_codec"),
    ("current", "horovodrun", "2+1", f"horovod or every_codec or dtype or outer or {_MAIN}"),
    ("legacy", "mpirun", "0,1,0", f"horovod and ({_MAIN} or sparse or not_finite)"),
    ("floors", "torch", "2x2", "train_alone and not replicas or buffers"),
]


@pytest.mark.parametrize(
    ("name", "launcher", "layout", "chosen"), LAUNCHES, ids=["-".join(row[:2]) for row in LAUNCHES]
)
def test_cases(name, launcher, layout, chosen, tmp_path):
    env = {} if launcher == "torch" else {"CASES_FRAMEWORK": "torch"}
    launch = functools.partial(on_hosts, layout, launcher=launcher, rtt=0.002, **env, **stack(name))
    arguments = [*["--noconftest"] * (launcher == "torch"), *cases("local"), "-k", chosen]
    run_cases(launch, len(Layout.parse(layout).hosts), arguments, tmp_path)


def test_a_script_that_cannot_be_edited_is_told_of_its_last_steps():
    done = torchrun(2, JOB, "ddp", spec="onebit,local-steps=2")
    assert re.search(r"local_steps=2.* in 5 steps, which is \d\d\.", "\n".join(said(done)))
    assert done.stdout.count("since they last met") == 1
