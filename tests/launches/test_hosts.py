"""Runs tests/ranks on hosts that are made of namespaces."""

import re

import pytest

from hvd_compress.cli.hosts import Layout
from tests.support import on_hosts

from .stacks import stack
from .test_cases import arguments_for

#: Only MPI can number ranks across the hosts in turn.
LAUNCHES = [
    ("current", "torch", "2x2", "hosts"),
    ("current", "torch", "2+1", "loops"),
    ("current", "tensorflow", "1+2", "hosts"),
    ("legacy", "torch", "0,1,0,1", "hosts"),
    ("legacy", "tensorflow", "0,1,0", "hosts"),
]


@pytest.mark.parametrize(
    ("name", "framework", "layout", "files"),
    LAUNCHES,
    ids=["-".join(launch[:3]) for launch in LAUNCHES],
)
def test_cases(name, framework, layout, files):
    # On Gloo, Horovod itself cannot add a process set whose hosts are unequal.
    env = {"CASES_FRAMEWORK": framework, "HOROVOD_DYNAMIC_PROCESS_SETS": int(layout == "0,1,0,1")}
    if framework == "tensorflow":  # Tracing is slow.
        env["CASES_ROUTES"] = "graph-keras" if name == "legacy" else "tape graph-keras"
    launcher = "mpirun" if name == "legacy" else "horovodrun"
    arguments = *arguments_for(files), "-k", "not trains_as_dense"  # Half of the loops will do.
    done = on_hosts(layout, *arguments, launcher=launcher, timeout=600, **env, **stack(name))
    assert len(re.findall(r"\d+ passed", done.stdout)) == len(Layout.parse(layout).hosts)
