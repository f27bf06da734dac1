"""`hvd-compress run`, on commands and scripts that know nothing of it."""

import functools
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import GLOO_RUN, horovodrun, on_hosts, run, through, torchrun

from .runner import cases, run_cases
from .stacks import stack

JOB = Path(__file__).with_name("stock_job.py")
UNSEEN = "The command has ended, and no training was seen on this host"


def said(done):
    return re.findall(r"hvd-compress: (.*)", done.stdout)


def test_cases(tmp_path):
    launch = functools.partial(torchrun, 2, spec="onebit,ef=corrected")
    run_cases(launch, 2, ["--noconftest", *cases("run")], tmp_path)


@pytest.mark.parametrize(("front_end", "steps"), [("torch", 5), ("keras", 4)])
def test_a_horovod_script_gets_the_bits_of_its_argument_and_keeps_its_own(front_end, steps):
    done = horovodrun(2, JOB, front_end, "compare", spec="onebit", **stack("current"))
    resume, own, ours, *_, theirs, timing = said(done)
    assert "resume starts" in resume and own.endswith("threads=1), and keeps that.")
    assert (
        float(
            re.match(
                rf"For model 1, OneBit.*True\) sent .* {steps} steps, which is ([\d.]+) ", ours
            )[1]
        )
        > 15
    )
    assert "AutoGraph" not in done.stdout
    assert "threads=1) sent" in theirs and "after the first took" in timing


def test_horovodrun_takes_it_to_hosts_that_inherit_no_environment(tmp_path):
    (ssh := tmp_path / "ssh").write_text('#!/bin/sh\nexec env -i PATH="$PATH" "$REAL" "$@"\n')
    ssh.chmod(0o755)
    script = 'export REAL=$(command -v ssh); export PATH="$0:$PATH"; exec "$@"'
    launcher = [*GLOO_RUN, "-np", 2, "-H", "host0:1,host1:1", "--network-interfaces", "eth0"]
    command = [*through("sketch,ratio=50"), *launcher, sys.executable, JOB, "torch"]
    done = on_hosts("2x1", "sh", "-c", script, tmp_path, *command, launcher="none")
    assert re.search(r"Sketch\(ratio=50\) sent .* 5 steps, which is [23]\d\.", done.stdout)


@pytest.mark.parametrize(
    ("spec", "front_end", "why"),
    [
        ("none", "ddp", "SPEC is none"),
        ("onebit", "fsdp", r"mesh of shape \(2,\) has no replicas and lies within one host"),
        ("onebit", "alone", "No gradient went through"),
    ],
)
def test_it_says_why_nothing_was_compressed(spec, front_end, why):
    alone = front_end == "alone"
    launch = (lambda *job: run([*through(spec), sys.executable, *job])) if alone else None
    *_, verdict, timing = said(
        (launch or functools.partial(torchrun, 2, spec=spec))(JOB, front_end)
    )
    assert re.match(f"Nothing was compressed.*{why}", verdict) and "The 4 steps after" in timing


def test_a_parent_that_forks_leaves_the_verdict_to_rank_0_and_none_leaves_it_its_compressor(
    tmp_path,
):
    program = f"""
import multiprocessing, torch, torch.distributed as dist, hvd_compress.torch
compression, model = hvd_compress.OneBit(), torch.nn.Linear(128, 128)
optimizer = torch.optim.SGD(model.parameters())

def train(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    hvd_compress.torch.attach(compression, replica)
    replica(torch.ones(128)).sum().backward()
    optimizer.step()
    dist.barrier()

for rank in range(2):
    multiprocessing.get_context("fork").Process(target=train, args=[rank]).start()
"""
    command = [*through("none"), sys.executable, "-c", program]
    own, verdict = said(run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1))
    assert "keeps that" in own and "times fewer bytes" in verdict


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("onebti -- touch ran", "nearest is 'onebit'"),
        ("sketch,ratio=2 -- touch ran", "from 40 to 400"),
        ("absent.json -- touch ran", "No such file"),
        (f"{__file__} -- touch ran", "the file is not JSON"),
        ("ddp-powersgd -- touch ran", "only `bench` runs"),
        ("-- touch ran", "SPEC comes first"),
        ("onebit --", "name a command"),
        ("onebit -- ./absent.py", "with python or a launcher"),
    ],
)
def test_a_wrong_line_is_refused_before_anything_runs(arguments, message, tmp_path):
    done = run(["hvd-compress", "run", *arguments.split()], check=False, cwd=tmp_path)
    assert done.returncode and message in done.stdout and not list(tmp_path.iterdir())


def test_streams_status_signals_and_arguments_pass_through(tmp_path):
    (spec := tmp_path / "run config.json").write_text(
        '{"Compressor": "TopK", "k": "1%"}', "utf-8-sig"
    )
    script = 'trap "exit 7" TERM; read line; echo "$line $1 $2"; while :; do sleep 0.05; done'
    command = [*through(str(spec)), "sh", "-c", script, "sh", "--", "$HOME; x"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        print("typed", file=process.stdin, flush=True)
        line = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        rest, errors = process.communicate(timeout=30)
    assert (line, rest, process.returncode) == ("typed -- $HOME; x\n", "", 7)
    assert re.fullmatch(f"hvd-compress: {UNSEEN}.*\n", errors)


@pytest.mark.parametrize("line", ['PYTHONPATH=. "$@"', 'p=$1; shift; exec "$p" -I "$@"'])
def test_a_script_that_hides_its_training_is_told_so_when_it_has_ended(line, tmp_path):
    program = "import os, time; time.sleep(0.5); print('trained'); os.wait()"
    script = (
        "bash",
        "-c",
        f"exec 3>&1 4>&1 100>&1 200>&1; {line}",
        "sh",
        sys.executable,
        "-uc",
        program,
    )
    done = run([*through("onebit"), *script], check=False, TMPDIR=tmp_path)
    assert re.fullmatch(f"trained.*No child processes.*{UNSEEN}.*PYTHONPATH.*", done.stdout, re.S)
    assert not list(tmp_path.iterdir())


def test_a_run_within_a_run_speaks_once_also_with_few_descriptors(tmp_path):
    command = "sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *through("none"), "sh", "-c", '"$@"; :'
    done = run([*command, "sh", *through("onebit"), "echo", "ran"], TMPDIR=tmp_path)
    assert re.fullmatch(f"ran\nhvd-compress: {UNSEEN}.*\n", done.stdout)


def test_another_process_imports_nothing_of_ours_and_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    program = "import sys, sitecustomize; print(sitecustomize.OWN, *sys.modules, *sys.path)"
    done = run(
        [*through("onebit"), sys.executable, "-c", program], PYTHONPATH=tmp_path, TMPDIR=tmp_path
    )
    assert done.stdout.startswith("True") and not re.search(r"numpy|run/site", done.stdout)
    assert [text.startswith(UNSEEN) for text in said(done)] == [True]
    assert not list(tmp_path.glob("hvd-compress-*"))


def test_a_python_without_the_package_says_so_and_trains_on(tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    (folder := tmp_path / "torch" / "optim").mkdir(parents=True)
    (folder / "optimizer.py").write_text("class Optimizer:\n def __init__(self): print('made')")
    program = "from torch.optim.optimizer import Optimizer; Optimizer()"
    command = [*through("onebit"), tmp_path / "bare/bin/python", "-c", program]
    done = run(command, cwd=tmp_path, PYTHONPATH=None)
    assert "made" in done.stdout and ["lacks hvd_compress" in text for text in said(done)] == [True]
