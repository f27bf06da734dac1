"""`attach`: one call that compresses the gradients of a model or of a trainer."""

from __future__ import annotations

from typing import Any

import torch

from ..compressors import Compressor, is_ours
from . import trainers
from .models import attach_model


def attach(
    compression: Compressor, model: Any, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Compress the gradients between the replicas of `model`. Call it once, on all ranks.

    `model` is a `DistributedDataParallel`, or the root of a model that `fully_shard` has put on a
    2-D mesh. Either may be compiled. `optimizer` gives the learning rate for corrected feedback
    and the groups for weight decay, and lets momentum or decay in both places be refused.

    In the model's place it takes a `transformers.Trainer`, an `accelerate.Accelerator` before
    `prepare`, or a Lightning `Trainer` before `fit`. Those know their own optimizers.
    """
    if not (is_ours(compression) and isinstance(compression, Compressor)):
        raise TypeError(f"compression must be a compressor such as OneBit(), not {compression!r}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    if attach_trainer := trainers.find(model):
        if optimizer is not None:
            raise TypeError("a trainer knows its own optimizers, so leave `optimizer` out")
        attach_trainer(compression, model)
    else:
        attach_model(compression, model, optimizer)
