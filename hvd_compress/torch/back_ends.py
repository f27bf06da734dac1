"""Chooses what codes a model's gradients: the C library, Triton or torch operations."""

from __future__ import annotations

import os
import re
import warnings

import torch

from ..codecs import Codec, PowerSGDCodec, formats_of
from ..config import validation
from ..exchange import Runtime
from ..kernels.torch import TorchKernels

_VARIABLE = "HVD_COMPRESS_BACKEND"
_SLOW = "Gradients are coded in torch operations, which is slow."
OLDEST_TRITON = (3, 4)
# Each build of torch names one Triton, and installing another breaks torch.compile.
_UPGRADE = (
    "install a CUDA or ROCm build of torch 2.8 or later, which brings its own. Under Horovod, "
    "then run `hvd-compress install-horovod` again."
)


def choose(runtime: Runtime, devices: set[torch.device]) -> TorchKernels | None:
    """The kernels for gradients on these devices, or None for the C library on the host."""
    wanted = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    validation.choice(_VARIABLE, wanted, ("auto", "host", "torch", "triton"))
    ledger, accelerated = runtime.ledger, any(device.type != "cpu" for device in devices)
    possible = len(devices) == 1 and runtime.codec.on_device
    if not possible or wanted == "host" or (wanted == "auto" and not accelerated):
        if accelerated:
            ledger.note_host_memory()
        return None
    (device,) = devices
    ledger.queued = accelerated
    if wanted == "torch":
        return TorchKernels(device)
    if wanted == "auto" and device.type != "cuda":
        ledger.notes["back end"] = f"{_SLOW} Triton takes only CUDA and ROCm tensors."
        return TorchKernels(device)
    try:
        return triton_kernels(device, runtime.codec, check=wanted == "auto")
    except Exception as error:  # Triton has many ways to fail, from its compiler and the driver.
        if wanted == "triton":
            raise RuntimeError(f"{_VARIABLE}=triton cannot be used: {error}") from error
        ledger.notes["back end"] = note = f"{_SLOW} {error}"
        if not isinstance(error, ImportError):
            warnings.warn(f"{note}\nRun `hvd-compress doctor --gpu`.", stacklevel=2)
        return TorchKernels(device)


def triton_kernels(
    device: torch.device, codec: Codec | None = None, check: bool = False
) -> TorchKernels:
    """With `check`, the codec's kernels must first give the C library's results on this device."""
    try:
        import triton
    except ImportError as error:
        raise ImportError(f"Triton is missing: {_UPGRADE}") from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < OLDEST_TRITON:
        raise ImportError(f"Triton {triton.__version__} is too old: {_UPGRADE}")
    from ..kernels.triton import TritonKernels, checks

    kernels = TritonKernels(device)
    if isinstance(codec, PowerSGDCodec):  # Its factors differ from torch's in their last bits.
        kernels.place = f"Triton on {device.type}"
    if check and codec and (wrong := checks.failures(kernels, checks.trials_of(formats_of(codec)))):
        raise RuntimeError(f"Triton's results differ from the C library's in {wrong[0]}.")
    return kernels
