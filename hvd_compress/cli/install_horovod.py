"""`hvd-compress install-horovod`: build Horovod 0.28.1 against today's frameworks.

Only build files, one bundled header and one declaration are mended. What Horovod does at run time
stays as published.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from ..seams.internals import HOROVOD as VERSION
from . import environment, horovod_cuda
from .errors import CommandError

SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Part of the cache key. Raise it when `mend` or `build_settings` changes what is built.
RECIPE = 4
BUILD_PACKAGES = ("setuptools", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml", "cffi")
# GCC 13 stopped including these through other headers, and the sources rely on that.
STANDARD_HEADERS = ("cstdint", "stdexcept", "array", "limits", "string")
KNOWN_FAILURES = (
    (r"Killed signal|out of memory|virtual memory exhausted",
     "the compiler ran out of memory; use --jobs 1"),
    (r"No space left on device", "the disk is full; free space or set TMPDIR"),
    (r"Could NOT find MPI", "MPI was not found; install it or unset HOROVOD_WITH_MPI"),
    (r"Could NOT find NCCL", "NCCL was asked for but not found; set HOROVOD_NCCL_HOME"),
    (r"Could NOT find CUDAToolkit|CMakeDetermineCUDACompiler.cmake.*\(message\)",
     "the CUDA toolkit is incomplete, or too old for this compiler; set CUDA_HOME to another"),
    (r"Could NOT find (Pytorch|Tensorflow)",
     "a framework that was asked for does not import; install it or unset HOROVOD_WITH_*"),
    (r"Python\.h: No such file", "the Python headers are missing; install python3-dev"),
    (r"DO NOT MATCH THE HASHES", "the download is not the published one; check the index"),
    (r"No matching distribution", "pip cannot reach a package; check the network and the index"),
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="install even if Horovod works")
    parser.add_argument(
        "--jobs", type=int, help="parallel compilers (default: fit cores and memory)"
    )
    parser.add_argument("--cache-dir", type=Path, help="where wheels and logs are kept")


def run(args: argparse.Namespace) -> int:
    frameworks = wanted_frameworks(environment.frameworks(), os.environ)
    gpu_visible = "torch" in frameworks and environment.torch_sees_cuda()
    probes = [] if args.force else list(map(environment.probe_horovod, frameworks))
    works = bool(probes) and all(probe.works for probe in probes)
    has_cuda = works and any("cuda" in probe.built_with for probe in probes)
    for_cuda = {} if has_cuda else horovod_cuda.settings(os.environ, gpu_visible)
    if works and not for_cuda:
        print(f"Horovod already works with {' and '.join(frameworks)}; leaving it alone.")
        if gpu_visible and not has_cuda:
            print(horovod_cuda.notice({}, gpu_visible))
        return 0
    settings = build_settings(frameworks, os.environ, have_mpi=bool(shutil.which("mpicxx")))
    settings.update(for_cuda)
    described = " and ".join(f"{name} {version}" for name, version in frameworks.items())
    notice = horovod_cuda.notice(settings, gpu_visible)
    print(f"Installing Horovod {VERSION} for {described}. {notice}", flush=True)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = (args.cache_dir or caches / "hvd-compress") / cache_key(frameworks, settings)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.log", "a") as log:
        wheel = next(folder.glob("horovod-*.whl"), None)
        if wheel is None:
            wheel = _build(frameworks, settings, args.jobs or _default_jobs(), folder, log)
        else:
            print(f"Using the cached wheel {wheel}")
        _pip("install the wheel", ["install", "--force-reinstall", "--no-deps", str(wheel)], log)
        _pip("install Horovod's dependencies", ["install", str(wheel)], log)
    for name in frameworks:
        probe = environment.probe_horovod(name)
        if not probe.works:
            wheel.unlink()
            raise CommandError(
                f"horovod.{name} was built but fails: {probe.error}\nLog: {log.name}"
            )
    print(f"Horovod {VERSION} works with {' and '.join(frameworks)}.")
    return 0


def wanted_frameworks(installed: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """The installed frameworks, with versions, that no HOROVOD_WITHOUT_* setting rules out."""
    wanted = {
        name: version
        for name, version in installed.items()
        if env.get(f"HOROVOD_WITHOUT_{environment.BUILD_NAMES[name]}") != "1"
    }
    if not wanted:
        raise CommandError(
            "Horovod is built against a framework, and none is installed (or HOROVOD_WITHOUT_* "
            "rules it out). Run `pip install torch` or `pip install tensorflow` first."
        )
    return wanted


def build_settings(
    frameworks: Mapping[str, str], env: Mapping[str, str], have_mpi: bool
) -> dict[str, str]:
    """The user's HOROVOD_* settings, and a default for each feature that they leave open."""
    settings = {key: value for key, value in env.items() if key.startswith("HOROVOD_")}
    features = {build: name in frameworks for name, build in environment.BUILD_NAMES.items()}
    features.update(GLOO=True, MXNET=False)
    # Horovod finds an installed MPI itself, and carries on if it is unusable.
    if not have_mpi and not any(value == "MPI" for value in settings.values()):
        features["MPI"] = False
    for feature, on in features.items():
        keys = f"HOROVOD_WITHOUT_{feature}", f"HOROVOD_WITH_{feature}"
        if not any(key in settings for key in keys):
            settings[keys[on]] = "1"
    return settings


def cache_key(frameworks: Mapping[str, str], settings: Mapping[str, str]) -> str:
    """A folder name that differs wherever the built wheel would."""
    parts = [f"py{sys.version_info[0]}.{sys.version_info[1]}", platform.machine()]
    parts += [f"{name}{version}" for name, version in sorted(frameworks.items())]
    rest = json.dumps([RECIPE, os.environ.get("CXX"), sorted(settings.items())])
    return "-".join([*parts, hashlib.sha256(rest.encode()).hexdigest()[:10]])


def mend(source: Path, frameworks: Mapping[str, str], cuda: bool) -> None:
    """Edit the unpacked sdist so that it builds."""

    def replace(file: str, old: str, new: str) -> None:
        text = (source / file).read_text()
        if old not in text:
            raise CommandError(f"{file} is not the one of Horovod {VERSION}: it lacks {old!r}")
        (source / file).write_text(text.replace(old, new))

    def at_least(name: str, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", frameworks.get(name, "0"))[:2])) >= version

    old_standard = "set(CMAKE_CXX_STANDARD 14)"
    includes = " ".join(f"-include {header}" for header in STANDARD_HEADERS)
    replace(
        "CMakeLists.txt",
        old_standard,
        "set(CMAKE_CXX_STANDARD 17)\n"
        f'set(CMAKE_CXX_FLAGS "${{CMAKE_CXX_FLAGS}} {includes}")\n'
        # CMake 4 refuses the minimum version that the bundled Gloo declares.
        "set(CMAKE_POLICY_VERSION_MINIMUM 3.5)",
    )
    standard = 20 if at_least("torch", 2, 9) else 17
    replace("horovod/torch/CMakeLists.txt", old_standard, f"set(CMAKE_CXX_STANDARD {standard})")
    if not cuda:  # Even the search for a compiler fails on a toolkit that is not whole.
        replace("CMakeLists.txt", "check_language(CUDA)\nif(NOT CMAKE_CUDA_COMPILER)", "if(FALSE)")
        found = 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)'
        replace("cmake/Modules/FindPytorch.cmake", found, "set(Pytorch_CUDA FALSE)")
    # pip's NCCL has no link without the version in its name.
    replace("cmake/Modules/FindNCCL.cmake", '"nccl"', "libnccl.so.2 nccl")
    if at_least("tensorflow", 2, 16):
        # GPU-only XLA operations, whose headers these releases do not ship.
        xla = 'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")'
        replace("horovod/tensorflow/CMakeLists.txt", xla, "")
    if at_least("tensorflow", 2, 18):
        # GPU builds call this, which TensorFlow no longer exports. As a template, its body can
        # stand ahead of the header that defines the stream.
        replace(
            "horovod/tensorflow/mpi_ops.cc",
            "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
            "template <typename S> GpuStreamHandle AsGpuStreamValue(S* stream) {\n"
            "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
            "}",
        )
    # GCC 14 refuses an unused template of the bundled FlatBuffers that assigns to this member.
    span = "third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
    replace(span, "const size_type count_;", "size_type count_;")
    replace("setup.py", "'RelWithDebInfo'", "'Release'")  # Debug information doubles the time.


def explain(log_text: str) -> str:
    """The most likely cause of a failure, from its log."""
    for pattern, cause in KNOWN_FAILURES:
        if re.search(pattern, log_text):
            return cause
    lines = [line.strip() for line in log_text.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\berror[: ]", line, re.IGNORECASE)]
    return errors[0] if errors else lines[-1] if lines else "no output"


def _build(
    frameworks: Mapping[str, str], settings: Mapping[str, str], jobs: int, folder: Path, log: TextIO
) -> Path:
    for tool in (os.environ.get("CXX", "c++").split()[0], "make"):
        if not shutil.which(tool):
            raise CommandError(f"`{tool}` is missing. Install it: apt-get install build-essential")
    print(f"Building it with {jobs} jobs. Log: {log.name}", flush=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    needs_cmake = "HOROVOD_CMAKE" not in settings and not shutil.which("cmake", path=path)
    _pip("install the build tools", ["install", *BUILD_PACKAGES, *["cmake"] * needs_cmake], log)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch:
        source = _fetch(Path(scratch), log)
        toolkit = settings.get(horovod_cuda.HOME)
        mend(source, frameworks, cuda=bool(toolkit))
        env = {**os.environ, **settings, "MAKEFLAGS": f"-j{jobs}", "PATH": path}
        if toolkit:  # Horovod asks torch for the headers and libraries, and torch reads this.
            env["CUDA_HOME"] = toolkit
        command = ["wheel", "-v", "--no-deps", "--no-build-isolation", "-w", scratch, str(source)]
        _pip("build Horovod", command, log, env, _progress())
        built = next(Path(scratch).glob("horovod-*.whl"))
        # A copy cut short must not pass for a cached wheel.
        return Path(shutil.copy(built, folder / "partial")).replace(folder / built.name)


def _fetch(scratch: Path, log: TextIO) -> Path:
    # With the hash in the requirement, pip checks it before it runs the sdist's setup.py.
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-build-isolation", "--no-binary", "horovod", "--require-hashes"]
    _pip(
        "download Horovod", ["download", *options, "-r", str(requirement), "-d", str(scratch)], log
    )
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        if hasattr(tarfile, "data_filter"):
            archive.extraction_filter = tarfile.data_filter
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _pip(
    purpose: str,
    arguments: Sequence[str],
    log: TextIO,
    env: Mapping[str, str] | None = None,
    watch: Callable[[str], None] | None = None,
) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    print("$", *command, file=log, flush=True)
    lines = []
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        errors="replace",
    ) as process:  # fmt: skip
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="", file=log, flush=True)
            if watch:
                watch(line)
    if process.returncode:
        raise CommandError(f"Could not {purpose}: {explain(''.join(lines))}\nLog: {log.name}")


def _progress() -> Callable[[str], None]:
    start, shown = time.monotonic(), -1

    def watch(line: str) -> None:
        nonlocal shown
        match = re.search(r"\[\s*(\d+)%\]", line)
        if match and int(match[1]) // 10 > shown:
            shown = int(match[1]) // 10
            print(f"  {match[1]:>3}%  {time.monotonic() - start:4.0f} s", flush=True)

    return watch


def _default_jobs() -> int:
    """One a core, but a compiler working on torch's headers takes about 2 GiB."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(os.cpu_count() or 1, memory >> 31))
