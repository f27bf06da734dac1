"""The device back end: the reference kernels in PyTorch's spelling."""

from __future__ import annotations

import numpy as np
import torch

from . import Array, Finite, Kernels

_CAPTURE_REFUSAL = (
    "a compressed exchange cannot be captured in a CUDA graph, since the host must take part in "
    "every step. Run the backward pass and the exchange outside the graph. The optimizer's step "
    "may have a graph of its own; under Horovod, call synchronize() before it and capture it "
    "within skip_synchronize()."
)


def is_capturing() -> bool:
    """Whether a CUDA graph is recording what this thread queues."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture() -> None:
    """Call it before a step reads from the device, changes any state or sends anything."""
    if is_capturing():
        raise RuntimeError(_CAPTURE_REFUSAL)


class TorchKernels(Kernels):
    """Keeps every array on `device`, and waits for it only in `fetch`."""

    xp = torch
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self.device = torch.empty(0, device=device).device  # With its index.
        self.place = f"torch on {self.device.type}"
        self._stream: torch.cuda.Stream | None = None

    def empty(self, size: int, dtype: str = "float32") -> Array:
        return torch.empty(size, dtype=getattr(torch, dtype), device=self.device)

    @torch.inference_mode(False)  # State and payloads outlast the caller's mode.
    def zeros(self, size: int, dtype: str = "float32") -> Array:
        return torch.zeros(size, dtype=getattr(torch, dtype), device=self.device)

    def flat(self, array: torch.Tensor) -> Array:
        # Writes through `data` do not count as the user's changes to a gradient.
        return array.data.view(-1)

    def arange(self, size: int) -> Array:
        return torch.arange(size, device=self.device)

    def adopt(self, array: np.ndarray | torch.Tensor) -> Array:
        return (torch.from_numpy(array) if isinstance(array, np.ndarray) else array).to(self.device)

    def upload(self, values: np.ndarray) -> Array:
        # Only a copy from pinned memory does not wait. PyTorch keeps that until the copy is done.
        queued = self.device.type == "cuda"
        staged = torch.empty(values.nbytes, dtype=torch.uint8, device="cpu", pin_memory=queued)
        staged.numpy()[:] = values.reshape(-1).view(np.uint8)
        arrived = staged.to(self.device, non_blocking=queued)
        return arrived.view(getattr(torch, values.dtype.name)).view(values.shape)

    def fetch(self, finite: Finite, *arrays: Array) -> tuple[bool, list[np.ndarray]]:
        known, flags = self._flags(finite)
        there = [array for array in arrays if isinstance(array, torch.Tensor)]
        if not there + flags:
            return known, list(arrays)
        joined = torch.cat(there + flags).cpu().numpy()
        *parts, rest = np.split(joined, np.cumsum([len(array) for array in there], dtype=int))
        fetched = [parts.pop(0) if isinstance(a, torch.Tensor) else a for a in arrays]
        return known and bool(rest.all()), fetched

    def follow(self) -> None:
        # A backward hook runs on the stream of its own weight, and `step()` on the caller's.
        if self.device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(self.device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def _flags(self, finite: Finite) -> tuple[bool, list[torch.Tensor]]:
        """What the host knows of a verdict, and bytes on the device of which none may be zero."""
        if isinstance(finite, torch.Tensor):
            return True, [finite.view(1).view(torch.uint8)]
        return bool(finite), []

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
