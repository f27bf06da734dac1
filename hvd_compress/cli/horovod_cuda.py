"""Decides whether Horovod is built for CUDA, and finds what that build needs.

Left alone, Horovod builds for CUDA whenever torch has an idea where a toolkit might be, even with
no GPU and no compiler there, and then fails.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from .errors import CommandError

#: The setting that marks a build as one for CUDA.
HOME = "HOROVOD_CUDA_HOME"
_USUAL_HOME = "/usr/local/cuda"
_HEADERS = ("include/cuda_runtime.h", "targets/*/include/cuda_runtime.h")
_NCCL_PLACES = ("HOROVOD_NCCL_HOME", "HOROVOD_NCCL_INCLUDE", "HOROVOD_NCCL_LIB")
_GET_TOOLKIT = "Install one, and put its nvcc on the PATH or set CUDA_HOME"


def settings(env: Mapping[str, str], gpu_visible: bool) -> dict[str, str]:
    """What to add to the user's settings. CUDA is built if they ask for it or a GPU can use it."""
    asked = [key for key, value in env.items() if value and key.startswith((HOME, "HOROVOD_GPU"))]
    if env.get("HOROVOD_GPU") == "ROCM" or not (asked or gpu_visible):
        return {}
    if toolkit := _toolkit(env):
        return {HOME: toolkit, **_nccl(env)}
    if asked:
        where = f" in {env[HOME]}" if env.get(HOME) else ""
        raise CommandError(
            f"{asked[0]} asks for a Horovod for GPUs, but there is no CUDA toolkit{where}. "
            f"{_GET_TOOLKIT}. To train on the CPU, unset {asked[0]}."
        )
    return {}


def notice(chosen: Mapping[str, str], gpu_visible: bool) -> str:
    """What the build with these settings will serve, for the user to read before it starts."""
    if chosen.get("HOROVOD_GPU") == "ROCM":
        return "It is for ROCm."
    if chosen.get(HOME):
        return f"It is for CUDA, with the toolkit in {chosen[HOME]}."
    if gpu_visible:
        return (
            f"There is no CUDA toolkit, so it will NOT take tensors on your GPU. {_GET_TOOLKIT}. "
            "Then run this again. DDP, FSDP2 and the trainers need no toolkit."
        )
    return "It is for the CPU. For NVIDIA GPUs, set HOROVOD_GPU_OPERATIONS=NCCL."


def _toolkit(env: Mapping[str, str]) -> str | None:
    """The first folder with nvcc and the headers, in the order in which torch looks."""
    nvcc = shutil.which("nvcc", path=env.get("PATH", ""))
    homes = [env.get("CUDA_HOME"), env.get("CUDA_PATH"), nvcc and Path(nvcc).resolve().parents[1]]
    for home in map(Path, filter(None, [env[HOME]] if env.get(HOME) else [*homes, _USUAL_HOME])):
        if (home / "bin" / "nvcc").exists() and any(any(home.glob(path)) for path in _HEADERS):
            return str(home.absolute())
    return None


def _nccl(env: Mapping[str, str]) -> dict[str, str]:
    """Unless the user names another, link the NCCL that pip installed, which torch loads anyway."""
    static = env.get("HOROVOD_NCCL_LINK", "").lower() == "static"  # pip has only the shared one.
    if "NCCL" not in env.values() or static or any(map(env.get, _NCCL_PLACES)):
        return {}
    for home in (Path(folder, "nvidia", "nccl") for folder in sys.path):
        if (home / "include" / "nccl.h").is_file():
            return {"HOROVOD_NCCL_HOME": str(home), "HOROVOD_NCCL_LINK": "SHARED"}
    return {}
