"""Takes much of the codec's noise out of Adam's second moment.

Feedback cancels the noise in Adam's first moment over a few steps. But its square stays in the
second, and would shrink every step as a lower learning rate does. A rotated codec's noise is a
known multiple of a mean's square, so a share of what Adam has just added is taken back.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..engine.noise import step_gain


@torch.no_grad()
def remove_noise(optimizer: torch.optim.Optimizer, swells: Mapping[int, float]) -> bool:
    """Call it right after a step of a plain Adam, with swells by the ids of weights.

    It says whether it changed any.
    """
    # A GradScaler may have had a fused step skipped.
    if not swells or getattr(optimizer, "found_inf", False):
        return False
    changed = False
    for group in optimizer.param_groups:
        weights = [p for p in group["params"] if id(p) in swells and p.grad is not None]
        if weights := [p for p in weights if "exp_avg_sq" in optimizer.state.get(p, ())]:
            moments = [_local(optimizer.state[p]["exp_avg_sq"]) for p in weights]
            means, newest = [_local(p.grad) for p in weights], 1 - float(group["betas"][1])
            shares = [newest * (step_gain(swells[id(p)]) ** -2 - 1) for p in weights]
            torch._foreach_addcmul_(moments, means, means, shares)
            torch._foreach_abs_(moments)  # Denormals may have been rounded below zero.
            changed = True
    return changed


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has squared the gradients as they are, and divides by that very moment."""
    horovods = "_hvd_compress" in vars(optimizer)  # Horovod makes a subclass of the user's class.
    kind = type(optimizer).__base__ if horovods else type(optimizer)
    return kind in (torch.optim.Adam, torch.optim.AdamW) and all(
        not group["amsgrad"]
        and (
            group.get("decoupled_weight_decay", kind is torch.optim.AdamW)
            or not group["weight_decay"]
        )
        for group in optimizer.param_groups
    )


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)
