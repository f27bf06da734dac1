"""What both PyTorch front ends do with parameters: name them, and lend their gradients."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence

import torch

from .. import validation
from ..exchange import Engine, Runtime, Transport
from ..feedback import TensorSpec, check_dtype
from ..kernels import Array
from .kernels import TorchKernels


def describe(runtime: Runtime, name: str, parameter: torch.Tensor) -> TensorSpec:
    shape, dtype = tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")
    spec = runtime.weights.find(parameter) or runtime.weights.add(
        parameter, name, shape, dtype, name
    )
    if shape != spec.shape:
        raise ValueError(f"{name} changed its shape from {spec.shape}; make a new compressor")
    return dataclasses.replace(spec, dtype=check_dtype(name, dtype))


class Lender:
    """An engine that takes torch gradients of any dtype, layout and device, and fills them in."""

    def __init__(
        self,
        runtime: Runtime,
        parameters: Sequence[torch.Tensor],
        specs: Sequence[TensorSpec],
        transport: Transport,
        summed: bool = False,
    ) -> None:
        device = _coding_device(runtime, {parameter.device for parameter in parameters})
        self.engine = Engine(runtime, specs, transport, device and TorchKernels(device), summed)
        self._parameters, self._on_host = parameters, device is None
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def submit(self, gradients: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Each gradient comes with its index."""
        self.engine.submit(itertools.starmap(self._lend, gradients))

    def finish(self, decays: Sequence[float] | None, finite: bool = True) -> None:
        """Wait for the means. `decays` has each parameter's coefficient of weight decay."""

        def decay(index: int) -> tuple[Array, float] | None:
            if not (decays and decays[index]):
                return None
            return self._flat(self._staged(self._parameters[index].detach())), decays[index]

        copies, self._copies = self._copies, []
        self.engine.finish(decay if decays else None, lambda: finite)
        for gradient, staged in copies:
            gradient.copy_(staged)

    def _lend(self, index: int, gradient: torch.Tensor) -> tuple[int, Array, Array]:
        staged = self._staged(gradient)
        if staged is not gradient:
            self._copies.append((gradient, staged))
        flat = self._flat(staged)
        return index, flat, flat

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if the kernels can work in it, else a copy."""
        placed = tensor.is_cpu or not self._on_host
        if placed and tensor.dtype is torch.float32 and tensor.is_contiguous():
            return tensor
        device = tensor.device if placed else "cpu"
        return torch.empty(tensor.shape, dtype=torch.float32, device=device).copy_(tensor)

    def _flat(self, staged: torch.Tensor) -> Array:
        # Writes through `data` do not count as the user's changes to a gradient.
        return staged.numpy().ravel() if self._on_host else staged.data.view(-1)


def _coding_device(runtime: Runtime, devices: set[torch.device]) -> torch.device | None:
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
