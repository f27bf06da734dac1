"""Which of Horovod's optimizers each weight belongs to: the last that was made with it."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch


class Owner(Protocol):
    optimizer: Any

    def before_unscale(self, scaler: Any) -> None: ...

    def retire(self) -> None:
        """Another has taken one of its weights."""


_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def claim(weight: torch.Tensor, owner: Owner) -> None:
    if older := _owners.get(id(weight)):
        older.retire()
    _owners[id(weight)] = owner


def owner_of(optimizer: torch.optim.Optimizer) -> Owner | None:
    """That of this optimizer, or of one that it wraps and shares its groups with."""
    groups = optimizer.param_groups
    first = next((p for group in groups for p in group["params"] if p.requires_grad), None)
    owner = _owners.get(id(first))
    return owner if owner and owner.optimizer.param_groups is groups else None
