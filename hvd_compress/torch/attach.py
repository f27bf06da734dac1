"""`attach`: one call that compresses the gradients of a model or of a trainer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from ..compressors import Compressor, require_compressor
from . import trainers
from .loops.optimizers import as_list
from .models import attach_model
from .trainers import fabric


def attach(
    compression: Compressor, model: Any, optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> None:
    """Compress the gradients between the replicas of `model`. Call it once, on all ranks.

    `model` is a `DistributedDataParallel`, or the root of a model that `fully_shard` has put on a
    2-D mesh. Either may be compiled. Its optimizers are found when they step. Corrected
    feedback and decay by group need them before that, so pass them as `optimizer`.

    In the model's place it takes a `transformers.Trainer`, an `accelerate.Accelerator` before
    `prepare`, a Lightning `Trainer` before `fit`, or a `Fabric` before `setup`. Those know their
    own optimizers. It also takes a model that Fabric's `setup` or torch's `replicate` has given.
    """
    require_compressor(compression)
    if attach_trainer := trainers.find(model):
        if optimizer is not None:
            raise TypeError("a trainer knows its own optimizers, so leave `optimizer` out")
        attach_trainer(compression, model)
    elif fabric.is_module(model):
        fabric.attach_module(compression, model, as_list(optimizer))
    else:
        attach_model(compression, model, as_list(optimizer))
