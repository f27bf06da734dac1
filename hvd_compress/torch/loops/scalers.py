"""Finds the GradScaler of a backward pass, by the loss that it has scaled."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ... import seams

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
_running: list[Any] = []


def running() -> Any:
    """Within a backward pass, the scaler of its loss, if it has one."""
    return _running[-1] if _running else None


@functools.cache
def install() -> None:
    for kind in (GradScaler, *GradScaler.__subclasses__()):
        if "scale" in vars(kind):
            seams.wrap(kind, "scale", "outputs")(_scale)


@torch.compiler.disable
def _scale(original: seams.Original, scaler: Any, *args: object, **kwargs: object) -> Any:
    scaled = original(scaler, *args, **kwargs)
    for loss in scaled if isinstance(scaled, (list, tuple)) else [scaled]:
        if scaler.is_enabled() and torch.is_tensor(loss) and loss.requires_grad:
            loss.register_hook(functools.partial(_enter, scaler))
    return scaled


@torch.compiler.disable
def _enter(scaler: Any, gradient: torch.Tensor) -> None:
    _running[:] = [scaler]
    # DDP and FSDP exchange in callbacks of their own, so this one puts its work behind those.
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(_running.clear))
