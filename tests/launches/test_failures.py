"""Workers that come, go and die."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hvd_compress as hc
from tests.support import GLOO_RUN, ROOT, horovodrun, make, run

from .stacks import stack

HERE = Path(__file__).parent


def elastic(folder, hosts, ranks, *job, **how):
    """Run Python on these hosts, which it may change in the folder's file `hosts`."""
    (folder / "hosts").write_text(hosts.replace(" ", "\n") + "\n")
    (script := folder / "discover").write_text(f"#!/bin/sh\ncat '{folder}/hosts'\n")
    script.chmod(0o755)
    launcher = [*GLOO_RUN, "-np", ranks, "--min-np", 1, "--max-np", 3, "--network-interfaces"]
    command = [*launcher, "lo", "--host-discovery-script", script, sys.executable, *job]
    return run(command, cwd=folder, **{**stack("current"), "PYTHONPATH": ROOT, **how}).stdout


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_an_elastic_job_shrinks_grows_and_survives_a_killed_worker(framework, tmp_path):
    hc.save(make("onebit"), tmp_path / "state")
    job = HERE / "elastic_job.py", framework, tmp_path / "hosts"
    assert elastic(tmp_path, "localhost:2 127.0.0.1:1", 3, *job).count("trained to the end") == 2


def test_an_elastic_fit_with_the_callbacks_files_grows_and_survives_a_killed_worker(tmp_path):
    job = HERE / "elastic_keras_job.py", tmp_path / "hosts"
    assert "trained to the end" in elastic(tmp_path, "localhost:1", 1, *job)


def assert_resumed_on(sizes, folder, output):
    """Step 100 was made twice, from the same weights and the same pending mean."""
    notes = list(map(json.loads, (folder / "journal").read_text().splitlines()))
    assert all(note["counted"] == note["step"] for note in notes)
    first, second = ([n for n in notes if (n["step"], n["size"]) == (100, size)] for size in sizes)
    assert (len(first), len(second)) == sizes and len({n["weight"] for n in first + second}) == 1
    wanted = sum(note["pending"] for note in first)
    assert abs(wanted) > 1e-4 and sum(note["pending"] for note in second) == pytest.approx(
        wanted, rel=1e-3
    )
    assert notes[-1]["step"] == 119 and float(re.findall(r"error ([\d.]+)", output)[0]) < 0.05


def test_the_recipe_for_elastic_horovod_resumes_from_disk_on_other_ranks(tmp_path):
    job = HERE / "recipe_job.py", 0, 120
    elastic(tmp_path, "localhost:2", 2, *job, 107, check=False)
    assert_resumed_on((2, 1), tmp_path, elastic(tmp_path, "localhost:1", 1, *job, -1))


def test_the_recipe_for_spot_instances_goes_on_when_a_host_is_gone(tmp_path):
    with socket.create_server(("localhost", 0)) as free:
        endpoint = f"localhost:{free.getsockname()[1]}"

    def host(ranks, first, **how):
        quick = f"is_host={first},last_call_timeout=15,keep_alive_interval=3"
        options = f"--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-conf {quick}"
        options += f" --rdzv-endpoint {endpoint} --local-addr localhost --nproc-per-node {ranks}"
        command = ["torchrun", *options.split(), HERE / "recipe_job.py", 1, 120, 107]
        how["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
        return run(command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=ROOT, **how).stdout

    with ThreadPoolExecutor() as pool:
        pool.submit(host, 1, 0, check=False, DOOMED=1)
        assert_resumed_on((3, 2), tmp_path, host(2, 1))


def test_trainers_that_are_stopped_leave_dense_trainings_checkpoints(tmp_path):
    command = sys.executable, "-m", "tests.launches.crashing_jobs", tmp_path, 0
    run(command, 600, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_when_a_rank_is_killed_the_other_gets_horovods_error(framework, tmp_path):
    job = HERE / "killed_job.py", tmp_path / "raised"
    done = horovodrun(2, *job, check=False, CASES_FRAMEWORK=framework, **stack("current"))
    assert done.returncode and (tmp_path / "raised").exists(), done.stdout


def test_a_job_that_ends_right_after_an_exchange_exits_cleanly(tmp_path):
    command = sys.executable, "-m", "tests.launches.abrupt_job", tmp_path
    run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
