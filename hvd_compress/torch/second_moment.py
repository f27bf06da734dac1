"""Takes the codec's noise out of Adam's second moment.

Feedback cancels the noise in Adam's first moment over a few steps. But its square stays in the
second, and would shrink every step as a lower learning rate does. A rotated codec's noise is a
known share of a mean's square, so that share of what Adam has just added is taken back.
"""

from __future__ import annotations

from collections.abc import Container

import torch


@torch.no_grad()
def remove_noise(optimizer: torch.optim.Optimizer, coded: Container[int], swell: float) -> bool:
    """Call it right after a step. `coded` has the ids of weights. It says if it changed any."""
    if swell == 1 or not isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):
        return False
    if getattr(optimizer, "found_inf", False):  # A GradScaler has had a fused step skipped.
        return False
    changed = False
    for group in optimizer.param_groups:
        decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
        if group["weight_decay"] and not decoupled:  # Then Adam has squared something else.
            continue
        weights = [p for p in group["params"] if id(p) in coded and p.grad is not None]
        if weights := [p for p in weights if "exp_avg_sq" in optimizer.state.get(p, ())]:
            moments = [_local(optimizer.state[p]["exp_avg_sq"]) for p in weights]
            means = [_local(p.grad) for p in weights]
            share = (1 - float(group["betas"][1])) * (1 - 1 / swell)
            torch._foreach_addcmul_(moments, means, means, -share)
            torch._foreach_abs_(moments)  # Denormals may have been rounded below zero.
            changed = True
    return changed


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)
