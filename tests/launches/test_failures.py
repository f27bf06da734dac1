"""Workers that come, go and die."""

import sys
from pathlib import Path

import pytest

from tests.support import horovodrun, run

from .stacks import stack

HERE = Path(__file__).parent


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_an_elastic_job_grows_and_survives_a_killed_worker(framework, tmp_path):
    hosts, script = tmp_path / "hosts", tmp_path / "discover"
    hosts.write_text("localhost:2\n")
    script.write_text(f"#!/bin/sh\ncat '{hosts}'\n")
    script.chmod(0o755)
    launcher = ["horovodrun", "-np", 2, "--min-np", 2, "--max-np", 3, "--network-interfaces", "lo"]
    job = [sys.executable, HERE / "elastic_job.py", framework, hosts]
    done = run([*launcher, "--host-discovery-script", script, *job], **stack("current"))
    assert done.stdout.count("ended after 3 steps on 3 ranks") == 2


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_when_a_rank_is_killed_the_other_gets_horovods_error(framework, tmp_path):
    job = HERE / "killed_job.py", tmp_path / "raised"
    done = horovodrun(2, *job, check=False, CASES_FRAMEWORK=framework, **stack("current"))
    assert done.returncode and (tmp_path / "raised").exists(), done.stdout


def test_a_job_that_ends_right_after_an_exchange_exits_cleanly(tmp_path):
    command = sys.executable, "-m", "tests.launches.abrupt_job", tmp_path
    run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
