import os

import pytest

from hvd_compress.cli import doctor_gpu, environment, main, selftest_gpu
from hvd_compress.cli.bench import methods
from hvd_compress.cli.environment import HorovodProbe
from tests.support import run


@pytest.mark.slow
def test_a_sound_installation_passes_in_both_frameworks():
    output = run(["hvd-compress", "doctor"], 600).stdout
    assert output.count("the self-test passed, with 30 times fewer bytes") == 2
    assert "built with gloo" in output and "instruction set" in output and "OpenMP" in output


@pytest.mark.parametrize(
    ("frameworks", "probe", "isa", "fix"),
    [
        ({}, None, "", "pip install torch"),
        (
            {"torch": "2"},
            HorovodProbe(error="undefined symbol"),
            "",
            "hvd-compress install-horovod",
        ),
        ({"torch": "2"}, HorovodProbe("0.27.0"), "", "hvd-compress install-horovod --force"),
        ({"torch": "2"}, HorovodProbe("0.28.1", ("gloo",)), "mmx", "with the CUDA toolkit"),
        ({"torch": "2"}, HorovodProbe("0.28.1", ("cuda",)), "mmx", "unset HVD_COMPRESS_ISA"),
    ],
)
def test_each_problem_comes_with_its_fix(frameworks, probe, isa, fix, monkeypatch, capsys):
    monkeypatch.setattr(environment, "frameworks", lambda: frameworks)
    monkeypatch.setattr(environment, "probe_horovod", lambda name: probe)
    monkeypatch.setattr(environment, "has_horovod", lambda: True)
    monkeypatch.setattr(environment, "torch_sees_cuda", lambda: True)
    monkeypatch.setenv("HVD_COMPRESS_ISA", isa)
    assert main(["doctor", "--no-self-test"]) == 1
    assert f"Fix: {fix}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_gpu_check_needs_no_horovod(tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError('there is no Horovod')")
    output = run(["hvd-compress", "doctor", "--gpu"], 900, PYTHONPATH=tmp_path).stdout
    assert output.count("the kernels agree with the C library") == len(methods.KERNELS)
    assert "on gloo (gather, sharded, two levels, FSDP2), to the same bits" in output
    assert output.count("bit/s") == len(methods.KERNELS) and "x add_" in output


BARE, STUCK = f"print('trying: {selftest_gpu.BARE}')", "import time; time.sleep(60)"


@pytest.mark.parametrize(
    ("on_nccl", "levels", "said"),
    [
        ([BARE, "print('4 ranks trained on nccl')"], ["ok"], "trained on nccl"),
        (
            [BARE, "raise SystemExit('Duplicate GPU')"],
            ["note", "ok"],
            "checked on NCCL: Duplicate GPU",
        ),
        ([BARE, STUCK], ["note", "ok"], "checked on NCCL: no result in 1 s"),
        ([BARE, "print('trying: FSDP2')", STUCK], ["FAIL"], "on nccl: FSDP2: no result in 1 s"),
        ([BARE, "print('wrong: step 3')", "1 / 0"], ["FAIL"], "a wrong result on nccl: step 3"),
        (["raise SystemExit('no torch')"], ["FAIL"], "starting the ranks: no torch"),
    ],
)
def test_an_nccl_that_cannot_run_is_told_from_a_fault_of_ours(on_nccl, levels, said, monkeypatch):
    real, jobs = doctor_gpu._run, {"nccl": "; ".join(on_nccl), "gloo": "print('4 ranks trained')"}
    monkeypatch.setattr(doctor_gpu, "_run", lambda job: real(["-Suc", jobs[job[-1]]]))
    monkeypatch.setattr(doctor_gpu, "_TRAINING_SECONDS", 1 if STUCK in on_nccl else 60)
    findings = list(doctor_gpu._train("cuda"))
    assert [finding.level for finding in findings] == levels and said in findings[0].text


def test_each_rank_is_a_host_to_nccl_and_keeps_off_the_clusters_network(monkeypatch):
    given = {"NCCL_COMM_ID": "localhost:1", "NCCL_NET": "IB", "NCCL_DEBUG": "INFO"}
    first, second = dict(given), dict(given)
    for rank, own in enumerate((first, second)):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", own)
            selftest_gpu._confine(rank)
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"] and "NCCL_COMM_ID" not in first
    kept = [first[f"NCCL_{name}"] for name in ("NET", "SOCKET_IFNAME", "DEBUG")]
    assert kept == ["Socket", "lo", "INFO"]


@pytest.mark.slow
def test_the_gpu_check_fails_without_a_gpu():
    hidden = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    for command in ("doctor --gpu", "bench kernels --device cuda", "bench --device CUDA"):
        done = run(["hvd-compress", *command.split()], check=False, **hidden)
        assert done.returncode == 1 and "sees no GPU" in done.stdout


@pytest.mark.parametrize(
    ("placing", "why"), [("--ranks 2 4", "4 ranks need a GPU each"), ("--hosts 2x1", "same GPUs")]
)
def test_bench_counts_the_gpus_before_it_starts_ranks(placing, why, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert main(["bench", "--device", "cuda", *placing.split()]) == 1
    assert why in capsys.readouterr().err


def test_a_gpu_that_fails_while_it_is_timed_is_reported_with_the_cause(monkeypatch, capsys):
    def fail(*arguments):
        raise RuntimeError("CUDA error: out of memory\nIt may be reported late.\nCompile with DSA.")

    monkeypatch.setattr(methods, "KERNELS", ["fp16"])
    monkeypatch.setattr("hvd_compress.cli.bench.kernels.measure_on", fail)
    assert main(["doctor", "--gpu", "--no-self-test"]) == 1
    assert "times: RuntimeError: CUDA error: out of memory" in capsys.readouterr().out
