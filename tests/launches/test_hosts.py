"""Runs tests/ranks on hosts that are made of namespaces."""

import functools

import pytest

from hvd_compress.cli.hosts import Layout
from tests.support import on_hosts

from .runner import cases, run_cases
from .stacks import stack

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
def test_cases(name, framework, layout, files, tmp_path):
    # On Gloo, Horovod itself cannot add a process set whose hosts are unequal.
    env = {"CASES_FRAMEWORK": framework, "HOROVOD_DYNAMIC_PROCESS_SETS": int(layout == "0,1,0,1")}
    if framework == "tensorflow":  # Tracing is slow.
        env["CASES_ROUTES"] = "graph-keras" if name == "legacy" else "tape graph-keras"
    elif name == "legacy":  # The other routes do not go through MPI, or go as this one does.
        env["CASES_ROUTES"] = "torch"
    env["CASES_SEEDS"] = "310:314"
    launcher = "mpirun" if name == "legacy" else "horovodrun"
    arguments = *cases(files), "-k", "not trains_as_dense"  # Half of the loops will do.
    launch = functools.partial(on_hosts, layout, launcher=launcher, **env, **stack(name))
    run_cases(launch, len(Layout.parse(layout).hosts), arguments, tmp_path)
