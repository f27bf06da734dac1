"""`attach`: one call that finds out how a model is distributed, and compresses its gradients."""

from __future__ import annotations

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from ..compressors import Compressor, is_ours
from .ddp import attach_ddp

# The attributes under which torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


def attach(
    compression: Compressor, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Compress the gradients between the replicas of `model`. Call it once, on all ranks.

    `model` is a `DistributedDataParallel`, or the root of a model that `fully_shard` has put on a
    2-D mesh. Either may be compiled. `optimizer` gives the learning rate for corrected feedback
    and the groups for weight decay, and lets momentum or decay in both places be refused.
    """
    if not (is_ours(compression) and isinstance(compression, Compressor)):
        raise TypeError(f"compression must be a compressor such as OneBit(), not {compression!r}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    inner = _unwrapped(model)
    if isinstance(inner, DistributedDataParallel):
        attach_ddp(compression, inner, optimizer)
    elif _is_sharded(inner):
        from .fsdp import attach_fsdp  # Older releases of PyTorch lack what this imports.

        attach_fsdp(compression, inner, optimizer)
    else:
        raise TypeError(
            "model must be a DistributedDataParallel or sharded by fully_shard, not "
            f"{type(inner).__name__}. {_advice(inner)}"
        )


def _unwrapped(model: object) -> object:
    while isinstance(model, torch.nn.Module) and not _is_sharded(model):
        inner = [child for name, child in model.named_children() if name in _WRAPPED]
        if not inner:
            break
        model = inner[0]
    return model


def _is_sharded(model: object) -> bool:
    """No model can be sharded unless FSDP has been imported."""
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    return any(isinstance(model, getattr(sys.modules.get(h), "FSDPModule", ())) for h in homes)


def _advice(model: object) -> str:
    if type(model).__name__ == "FullyShardedDataParallel":
        return "That is the first FSDP: shard the model with torch.distributed.fsdp.fully_shard."
    if isinstance(model, torch.nn.Module) and any(map(_is_sharded, model.modules())):
        return "Parts of it are sharded: call fully_shard on the whole model too."
    return "Wrap or shard it first. Under Horovod, give compression to hvd.DistributedOptimizer."
