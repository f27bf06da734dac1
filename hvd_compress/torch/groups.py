"""What the engine needs to know of a torch optimizer's parameter groups."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..exchange import Runtime
from ..feedback import OptimizerTraits

#: A parameter group's own value of the compressor's `weight_decay`.
DECAY_KEY = "compression_weight_decay"


def traits(optimizer: torch.optim.Optimizer) -> OptimizerTraits:
    groups = optimizer.param_groups
    return OptimizerTraits(
        momentum=max(float(g.get("momentum") or g.get("betas", [0])[0] or 0) for g in groups),
        weight_decay=max(float(g.get("weight_decay") or 0) for g in groups),
        adaptive=any("eps" in group for group in groups),
    )


def rates(
    runtime: Runtime, optimizer: torch.optim.Optimizer, numbers: Sequence[int]
) -> list[float] | None:
    """The learning rates of the groups with these numbers, if the feedback uses them."""
    if runtime.options.ef != "corrected":
        return None
    if any(group.get("lr") is None for group in optimizer.param_groups):
        runtime.require_rate(type(optimizer).__name__, "use ef=True")
    by_group = [float(group["lr"]) for group in optimizer.param_groups]
    return [by_group[number] for number in numbers]


def decays(
    runtime: Runtime, optimizer: torch.optim.Optimizer, numbers: Sequence[int]
) -> list[float] | None:
    """The compressor's weight decay in the groups with these numbers, if it has any."""
    default = runtime.options.weight_decay
    if not default:
        return None
    by_group = [float(group.get(DECAY_KEY, default)) for group in optimizer.param_groups]
    return [by_group[number] for number in numbers]
