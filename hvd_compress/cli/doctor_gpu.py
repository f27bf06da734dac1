"""`hvd-compress doctor --gpu`: the kernels' results, some training and the codecs' times."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from ..codecs import formats_of
from ..kernels.torch import TorchKernels
from ..torch.back_ends import triton_kernels
from . import selftest_gpu
from .bench import kernels as bench
from .bench import methods, report
from .findings import Finding

_TRAINING_SECONDS = 600
_TIMED_VALUES, _INTERPRETED_VALUES = 25_600_000, 4096
_OTHERWISE = "set HVD_COMPRESS_BACKEND=torch, try another Triton, and report this output"


def findings(self_test: bool) -> Iterator[Finding]:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        fix = "install a CUDA or ROCm build of torch and its driver; check CUDA_VISIBLE_DEVICES"
        yield Finding("FAIL", f"torch {torch.__version__} sees no GPU", fix)
        return
    try:
        kernels = triton_kernels(torch.device("cpu" if interpreted else "cuda"))
    except Exception as error:  # Triton starts its driver here, for which it needs a C compiler.
        fix = "install the Triton that this torch names in its requirements, and a C compiler"
        yield Finding("FAIL", _gist(error), fix)
        return
    versions = f"torch {torch.__version__}, Triton {sys.modules['triton'].__version__}"
    if interpreted:
        text = f"{versions}, interpreted on the CPU: no GPU is checked, and the times mean nothing"
        yield Finding("note", text, "unset TRITON_INTERPRET")
    else:
        yield Finding("ok", f"{versions}, {torch.cuda.get_device_name(kernels.device)}")
    sound: list[str] = []
    yield from _compare(kernels, sound)
    if self_test:
        yield from _train(kernels.device.type)
    if sound:
        yield _time(kernels, sound, _INTERPRETED_VALUES if interpreted else _TIMED_VALUES)


def _compare(kernels: TorchKernels, sound: list[str]) -> Iterator[Finding]:
    """Add the methods that pass to `sound`. Kernels that several methods share are tried once."""
    from ..kernels.triton import checks

    faults: dict[str, str] = {}
    for method in methods.KERNELS:
        trials = checks.trials_of(formats_of(methods.compressor(method).codec))
        for subject in [subject for subject in trials if subject not in faults]:
            try:
                wrong = checks.failures(kernels, {subject: trials[subject]})
                faults[subject] = f"{wrong[0]} differs from the C library" if wrong else ""
            except Exception as error:
                faults[subject] = f"{subject}: {_gist(error)}"
        if fault := next(filter(None, map(faults.get, trials)), ""):
            yield Finding("FAIL", f"{method}: {fault}", _OTHERWISE)
        else:
            sound.append(method)
            yield Finding("ok", f"{method}: the kernels agree with the C library")


def _train(kind: str) -> Iterator[Finding]:
    """Where NCCL cannot share the GPU, Gloo still shows whether the kernels train."""
    if kind == "cuda":
        yield (finding := _train_on(kind, "nccl"))
        if finding.level != "note":
            return
    yield _train_on(kind, "gloo")


def _train_on(kind: str, backend: str) -> Finding:
    arguments = ["-m", selftest_gpu.__name__, kind, backend]
    fix = f"see why in the output of `{'NCCL_DEBUG=INFO ' * (backend == 'nccl')}python "
    fix += f"{' '.join(arguments)}`"
    lines, failure = _run(arguments)

    def after(mark: str) -> list[str]:
        return [line.partition(mark)[2] for line in lines if mark in line]

    if wrong := after(selftest_gpu.WRONG):
        return Finding("FAIL", f"a wrong result on {backend}: {wrong[0]}", "report this output")
    if not failure and (passed := after(selftest_gpu.PASSED)):
        return Finding("ok", selftest_gpu.PASSED + passed[0])
    stage = ["starting the ranks", *after(selftest_gpu.STAGE)][-1]
    if backend == "nccl" and stage == selftest_gpu.BARE:
        text = f"NCCL cannot run {selftest_gpu.RANKS} ranks here, even without this package"
        return Finding("note", f"{text}, so nothing is checked on NCCL: {failure}", fix)
    return Finding("FAIL", f"training on {backend}: {stage}: {failure or 'no result'}", fix)


def _run(arguments: list[str]) -> tuple[list[str], str]:
    """The lines that Python prints with these arguments, and why it failed if it did."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:  # At the time limit it is killed, and PyTorch has made its ranks end with it.
            command, how = [sys.executable, *arguments], subprocess.STDOUT
            done = subprocess.run(command, stdout=output, stderr=how, timeout=_TRAINING_SECONDS)
        except subprocess.TimeoutExpired:
            done = None
        output.seek(0)
        lines = output.read().strip().splitlines() or ["no output"]
    if done is None:
        return lines, f"no result in {_TRAINING_SECONDS} s"
    return lines, lines[-1] if done.returncode else ""


def _time(kernels: TorchKernels, sound: list[str], size: int) -> Finding:
    try:
        rows = bench.measure_on(kernels, sound, size)
    except RuntimeError as error:  # Such as a GPU whose memory another job has filled.
        fix = "free the GPU, or run `hvd-compress bench kernels --device cuda --sizes 1M`"
        return Finding("FAIL", f"times: {_gist(error)}", fix)
    return Finding("ok", f"times\n\n{report.table('kernels', rows)}")


def _gist(error: Exception) -> str:
    """CUDA gives the cause in the first line of its messages, and Triton's compiler in the last."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: " + " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
