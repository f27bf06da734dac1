"""Where gradients are coded, and the copies of those that the kernels cannot work in."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

from .. import validation
from ..engine import Runtime

_IN_PLACE = {torch.float32, torch.float16, torch.bfloat16}


def staged(tensors: Sequence[torch.Tensor], on_host: bool) -> Sequence[torch.Tensor]:
    """The same sequence if the kernels can work in all of these tensors, else one with copies."""
    if (
        all(map(torch.Tensor.is_contiguous, tensors))
        and {tensor.dtype for tensor in tensors} <= _IN_PLACE
        and (not on_host or {tensor.is_cpu for tensor in tensors} <= {True})
    ):
        return tensors
    return [_stage(tensor, on_host) for tensor in tensors]


def _stage(tensor: torch.Tensor, on_host: bool) -> torch.Tensor:
    dtype = tensor.dtype if tensor.dtype in _IN_PLACE else torch.float32
    device = torch.device("cpu") if on_host else tensor.device
    if tensor.is_contiguous() and (dtype, device) == (tensor.dtype, tensor.device):
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach())


def coding_device(runtime: Runtime, devices: set[torch.device]) -> torch.device | None:
    """Where to code in torch operations, or None for the C library on the host."""
    backend = os.environ.get("HVD_COMPRESS_BACKEND", "auto").strip().lower()
    validation.choice("HVD_COMPRESS_BACKEND", backend, ("auto", "host", "torch"))
    accelerated = any(device.type != "cpu" for device in devices)
    wanted = backend == "torch" or (backend == "auto" and accelerated)
    if wanted and len(devices) == 1 and runtime.codec.on_device:
        return next(iter(devices))
    if accelerated:
        runtime.ledger.note_host_memory()
    return None
