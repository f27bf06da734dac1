"""`hvd-compress doctor`: what is installed, whether it works, and the fix where it does not."""

from __future__ import annotations

import argparse
import platform
import re
import subprocess
from collections.abc import Iterator
from typing import Any

from .._version import __version__
from ..kernels import Native, default_threads, has_openmp, instruction_sets
from ..seams.internals import HOROVOD
from . import environment, launch, selftest
from .errors import CommandError
from .findings import Finding

_SELF_TEST_SECONDS = 300
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir ."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-self-test", action="store_true", help="start no ranks")
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="check and time the GPU kernels, and try NCCL; needs no Horovod",
    )


def run(args: argparse.Namespace) -> int:
    print(f"hvd_compress {__version__}, Python {platform.python_version()}, {platform.machine()}")
    failed = False
    for findings in (_library(), (_gpu if args.gpu else _frameworks)(not args.no_self_test)):
        for level, text, fix in findings:
            print(f"{level:<5} {text}" + bool(fix) * f"\n      Fix: {fix}", flush=True)
            failed = failed or level == "FAIL"
    return int(failed)


def _library() -> Iterator[Finding]:
    available = instruction_sets()
    try:
        isa = Native().isa
    except ValueError as error:
        yield Finding("FAIL", f"instruction set: {error}", "unset HVD_COMPRESS_ISA")
    else:
        text = f"instruction set: {isa} (this processor runs {', '.join(available)})"
        forced = isa != available[-1]
        yield Finding("note", text, "unset HVD_COMPRESS_ISA") if forced else Finding("ok", text)
    if has_openmp():
        yield Finding("ok", f"OpenMP: threads for the ranks of this host: {default_threads()}")
    else:
        fix = f"install GCC or libomp-dev, unset HVD_COMPRESS_OPENMP, and run `{_REINSTALL}`"
        yield Finding("note", "OpenMP: not built in, so each rank codes on one thread", fix)


def _gpu(self_test: bool) -> Iterator[Finding]:
    if "torch" not in environment.frameworks():
        yield Finding("FAIL", "the GPU kernels need PyTorch", "pip install torch")
        return
    from . import doctor_gpu

    yield from doctor_gpu.findings(self_test)


def _frameworks(self_test: bool) -> Iterator[Finding]:
    installed = environment.frameworks()
    if not installed:
        fix = "pip install torch; or for TensorFlow, that and `hvd-compress install-horovod`"
        yield Finding("FAIL", "neither PyTorch nor TensorFlow is installed", fix)
    if "torch" in installed and not environment.has_horovod():
        yield Finding("ok", f"torch {installed['torch']}")
        text = "Horovod is not installed. DDP, FSDP2 and the trainers do not need it"
        yield Finding("note", f"{text}; `hvd-compress install-horovod` builds it")
        if self_test:
            yield _self_test(selftest.DDP)
        return
    keras = environment.version_of("keras") or ""
    for name, version in installed.items():
        yield Finding("ok", f"{name} {version}")
        if name == "tensorflow" and keras and int(keras.split(".")[0]) >= 3:
            yield Finding(
                "note",
                f"Keras {keras}: with Horovod's own Compression, each rank trains alone",
                "pass a compressor of this package, or hvd_compress.tensorflow.Compression.none",
            )
        finding = _horovod(name)
        yield finding
        if self_test and finding.level != "FAIL":
            yield _self_test(name)


def _horovod(framework: str) -> Finding:
    probe, name = environment.probe_horovod(framework), f"horovod.{framework}"
    if not probe.works:
        return Finding("FAIL", f"{name}: {probe.error}", "hvd-compress install-horovod")
    if probe.version.split("+")[0] != HOROVOD:
        text = f"{name} is {probe.version}, and only {HOROVOD} is supported"
        return Finding("FAIL", text, "hvd-compress install-horovod --force")
    if framework == "torch" and "cuda" not in probe.built_with and environment.torch_sees_cuda():
        text = f"{name} was built without CUDA, so it takes no tensors on this machine's GPU"
        return Finding("note", text, "with the CUDA toolkit, run hvd-compress install-horovod")
    return Finding("ok", f"{name} {probe.version}, built with {', '.join(probe.built_with)}")


def _self_test(framework: str) -> Finding:
    name, arguments = f"2 ranks of {framework}", ["-m", selftest.__name__, framework]
    horovod = framework != selftest.DDP
    launcher = "horovodrun -np 2 --verbose python" if horovod else "torchrun --nproc-per-node 2"
    fix = f"see why in the output of `{launcher} {' '.join(arguments)}`"
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = launch.run_ranks(2, arguments, None, _SELF_TEST_SECONDS, horovod, **output)
    except subprocess.TimeoutExpired:
        return Finding("FAIL", f"{name}: no result in {_SELF_TEST_SECONDS} s", fix)
    except CommandError as error:
        return Finding("FAIL", f"{name}: {error}", "hvd-compress install-horovod --force")
    if not done.returncode and (line := re.search(f"{selftest.PASSED}.*", done.stdout)):
        return Finding("ok", f"{name}: {line[0]}")
    if "run as root" in done.stdout:
        fix = "run as another user, or set OMPI_ALLOW_RUN_AS_ROOT=1 and ..._ROOT_CONFIRM=1"
    of_ranks = re.findall(r"(?:<stderr>|\[rank\d\]):\s*(\S.*)", done.stdout)
    causes = [line for line in of_ranks if "Error" in line] or of_ranks or done.stdout.splitlines()
    return Finding("FAIL", f"{name}: {causes[-1] if causes else 'no output'}", fix)
