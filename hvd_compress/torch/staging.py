"""The copies of those gradients and weights that the kernels cannot work in."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_IN_PLACE = {torch.float32, torch.float16, torch.bfloat16}


def staged(tensors: Sequence[torch.Tensor], device: torch.device) -> Sequence[torch.Tensor]:
    """The same sequence if kernels on `device` can work in all of these, else one with copies."""
    if device.type == "cpu":
        placed = {tensor.is_cpu for tensor in tensors} <= {True}
    else:
        placed = {tensor.device for tensor in tensors} <= {device}
    if (
        placed
        and all(map(torch.Tensor.is_contiguous, tensors))
        and {tensor.dtype for tensor in tensors} <= _IN_PLACE
    ):
        return tensors
    return [_stage(tensor, device) for tensor in tensors]


def _stage(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    dtype = tensor.dtype if tensor.dtype in _IN_PLACE else torch.float32
    if tensor.is_contiguous() and (dtype, device) == (tensor.dtype, tensor.device):
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach())
