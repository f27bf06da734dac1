"""What the engine needs to know of a torch optimizer's parameter groups."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence

import torch

from ...exchange import Runtime
from ...policies import rules

#: A parameter group's own value of the compressor's `weight_decay`.
DECAY_KEY = "compression_weight_decay"


def check(runtime: Runtime, optimizer: torch.optim.Optimizer, warn: bool = False) -> None:
    """Refuse an optimizer that does not suit the compressor. Its settings may change each step."""
    groups = optimizer.param_groups
    traits = rules.OptimizerTraits(
        momentum=max(float(g.get("momentum") or g.get("betas", [0])[0] or 0) for g in groups),
        weight_decay=max(float(g.get("weight_decay") or 0) for g in groups),
        adaptive=any("eps" in group for group in groups),
    )
    runtime.check_optimizer(traits, warn)
    if any(group.get("lr") is None for group in groups):
        rules.require_rate(runtime.options, type(optimizer).__name__, "use ef=True")


def after_each_step(
    optimizer: torch.optim.Optimizer | None, method: Callable[[torch.optim.Optimizer], None]
) -> None:
    if optimizer is not None:
        reference = weakref.WeakMethod(method)
        add_step_hook(optimizer, lambda own, *_: (call := reference()) and call(own))


def add_step_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., object]) -> None:
    """A wrapper that skips `Optimizer.__init__` takes no hooks. The weights show its steps."""
    with contextlib.suppress(AttributeError):
        optimizer.register_step_post_hook(hook)


def group_numbers(
    optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
) -> list[int]:
    """Each parameter's group. One that the optimizer lacks counts as the first group's."""
    numbers = {p: n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}
    return [numbers.get(parameter, 0) for parameter in parameters]


def group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def setting(
    optimizer: torch.optim.Optimizer, numbers: Sequence[int], key: str, default: float
) -> list[float]:
    """One setting of the groups with these numbers."""
    by_group = [float(group.get(key, default)) for group in optimizer.param_groups]
    return [by_group[number] for number in numbers]
