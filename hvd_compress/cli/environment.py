"""What is installed, found without importing a framework into this process."""

from __future__ import annotations

import importlib.metadata
import json
import subprocess
import sys
from dataclasses import dataclass

# Each framework's name in Horovod's HOROVOD_WITH_* settings.
BUILD_NAMES = {"torch": "PYTORCH", "tensorflow": "TENSORFLOW"}
_DISTRIBUTIONS = {
    "torch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-aarch64", "tensorflow-macos"),
}
_PROBE = """
import json, horovod, horovod.{framework} as hvd
built = [name for name in ("gloo", "mpi", "nccl", "cuda") if getattr(hvd, name + "_built")()]
hvd.init
print(json.dumps([horovod.__version__, built]))
"""


@dataclass(frozen=True)
class HorovodProbe:
    """The result of importing one Horovod front end."""

    version: str = ""
    built_with: tuple[str, ...] = ()
    error: str = ""

    @property
    def works(self) -> bool:
        return not self.error


def version_of(*distributions: str) -> str | None:
    """The version of the first of these distributions that is installed."""
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def frameworks() -> dict[str, str]:
    """The version of each installed framework."""
    found = {name: version_of(*names) for name, names in _DISTRIBUTIONS.items()}
    return {name: version for name, version in found.items() if version}


def has_horovod() -> bool:
    return version_of("horovod") is not None


def torch_sees_cuda() -> bool:
    """Whether torch can use an NVIDIA GPU here. A ROCm build calls its devices CUDA too."""
    program = "import torch; assert torch.version.cuda and torch.cuda.is_available()"
    try:
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300)
    except subprocess.TimeoutExpired:  # A driver that hangs gives no GPU to train on.
        return False
    return not done.returncode


def probe_horovod(framework: str) -> HorovodProbe:
    """Import `horovod.<framework>` in a child, since a stale build can crash its importer."""
    command = [sys.executable, "-c", _PROBE.format(framework=framework)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired:
        return HorovodProbe(error="the import did not finish in 5 minutes")
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        return HorovodProbe(error=lines[-1] if lines else f"exit status {done.returncode}")
    version, built = json.loads(done.stdout.strip().splitlines()[-1])
    return HorovodProbe(version, tuple(built))
