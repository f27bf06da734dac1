"""The device back end: the portable kernels in PyTorch's spelling."""

from __future__ import annotations

import numpy as np
import torch

from ..kernels import Array, Finite, Kernels


class TorchKernels(Kernels):
    """Keeps every array on `device`, and never waits for it."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device(device)
        self.place = f"torch on {self.device.type}"

    def empty(self, size: int, dtype: str = "float32") -> Array:
        return torch.empty(size, dtype=getattr(torch, dtype), device=self.device)

    def zeros(self, size: int, dtype: str = "float32") -> Array:
        return torch.zeros(size, dtype=getattr(torch, dtype), device=self.device)

    def flat(self, array: torch.Tensor) -> Array:
        # Writes through `data` do not count as the user's changes to a gradient.
        return array.data.view(-1)

    def arange(self, size: int) -> Array:
        return torch.arange(size, device=self.device)

    def adopt(self, array: np.ndarray | torch.Tensor) -> Array:
        return (torch.from_numpy(array) if isinstance(array, np.ndarray) else array).to(self.device)

    def cast(self, array: torch.Tensor, dtype: str) -> Array:
        return array.to(getattr(torch, dtype))

    def bitcast(self, array: torch.Tensor, dtype: str) -> Array:
        flat = array.contiguous().view(-1)
        if flat.storage_offset() % 4 or flat.stride(0) != 1:
            flat = flat.clone(memory_format=torch.contiguous_format)
        return flat.view(getattr(torch, dtype)).view(*array.shape[:-1], -1)

    def divide(self, array: torch.Tensor, number: float) -> Array:
        # On a GPU, dividing by a Python number multiplies by its reciprocal.
        return array / array.new_full((1,), number)

    def largest(self, keys: torch.Tensor, k: int) -> Array:
        return keys.topk(k, sorted=False).indices.sort().values

    def matmul(self, factor: Array, matrix: Array, transpose: bool) -> Array:
        # The caller's autocast would round the product to 16 bits.
        if self.device.type == "meta":
            return super().matmul(factor, matrix, transpose)
        with torch.autocast(self.device.type, enabled=False):
            return super().matmul(factor, matrix, transpose)

    def surely(self, condition: Finite) -> bool:
        return self.device.type == "cpu" and bool(condition)

    def require(self, valid: Array, fault: str) -> None:
        # Asking a GPU would wait for it. The decoders stay in bounds without the answer.
        if self.device.type == "cpu":
            super().require(valid, fault)
