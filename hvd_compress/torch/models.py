"""Finds out how a model is distributed, and gives it to that front end."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..compressors import Compressor
from ..policies.rules import UnservedError
from ..seams import internals
from .ddp import attach_ddp
from .local.steps import LocalSteps
from .loops.loop import Loop

FIRST_FSDP = "That is the first FSDP: shard the model with torch.distributed.fsdp.fully_shard."
# Where torch.compile, activation checkpointing and Fabric keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_REPLICATE = "torch.distributed._composable.replicate"


def attach_model(
    compression: Compressor, model: object, optimizers: list[torch.optim.Optimizer]
) -> Loop | LocalSteps | None:
    """A provisional compressor passes over a model that it cannot serve, and notes why."""
    runtime = compression._runtime
    try:
        if runtime.provisional and not is_replicated(model):
            raise UnservedError("it is neither under DDP nor sharded by fully_shard")
        return _attach(compression, unwrapped(model), optimizers)
    except UnservedError as error:
        if not runtime.provisional:
            raise
        runtime.ledger.notes["unserved"], runtime.displaced = str(error), True
        return None


def _attach(
    compression: Compressor, inner: Any, optimizers: list[torch.optim.Optimizer]
) -> Loop | LocalSteps:
    if isinstance(inner, DistributedDataParallel):
        return attach_ddp(compression, inner, optimizers)
    if _is_composed(inner):
        internals.check("replicate", "torch")
        if not (state := sys.modules[_REPLICATE].replicate.state(inner)).has_initialized:
            state.lazy_init()
        return attach_ddp(compression, state._ddp, optimizers, inner)
    if _is_sharded(inner):
        from .fsdp.averager import attach_fsdp  # Older releases of PyTorch lack what this imports.

        return attach_fsdp(compression, inner, optimizers)
    raise TypeError(
        "model must be a DistributedDataParallel or sharded by fully_shard, not "
        f"{type(inner).__name__}. {_advice(inner)}"
    )


def is_replicated(model: object) -> bool:
    inner = unwrapped(model)
    return isinstance(inner, DistributedDataParallel) or _is_composed(inner) or _is_sharded(inner)


def is_trained(model: torch.nn.Module | None) -> bool:
    return model is not None and any(p.requires_grad for p in model.parameters())


def replicated_parts(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost modules in `model` that are DDP or sharded."""
    if is_replicated(model):
        return [unwrapped(model)]
    return list(dict.fromkeys(p for child in model.children() for p in replicated_parts(child)))


def unwrapped(model: Any) -> Any:
    while isinstance(model, torch.nn.Module) and not _is_sharded(model):
        inner = [child for name, child in model.named_children() if name in _WRAPPED]
        if not inner:
            break
        model = inner[0]
    return model


def _is_composed(model: object) -> bool:
    """Whether `replicate` has given it a DDP of its own."""
    return isinstance(model, getattr(sys.modules.get(_REPLICATE), "DDP", ()))


def _is_sharded(model: object) -> bool:
    """No model can be sharded unless FSDP has been imported."""
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    return any(isinstance(model, getattr(sys.modules.get(h), "FSDPModule", ())) for h in homes)


def _advice(model: object) -> str:
    if type(model).__name__ == "FullyShardedDataParallel":
        return FIRST_FSDP
    if isinstance(model, torch.nn.Module) and any(map(_is_sharded, model.modules())):
        return "Parts of it are sharded: call fully_shard on the whole model too."
    return (
        "Wrap or shard it first, or pass the Trainer, Accelerator or Fabric that will. Under "
        "Horovod, give compression to hvd.DistributedOptimizer."
    )
