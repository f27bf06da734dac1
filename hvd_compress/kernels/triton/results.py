"""Results that each program leaves in a place of its own, to be put together when they are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


class Verdict:
    """Stands for a `Finite`. Joining two with `&` takes no work on the device."""

    __array_ufunc__ = None  # This makes NumPy's booleans leave `&` to us.

    def __init__(self, flags: Sequence[torch.Tensor], known: bool = True) -> None:
        #: It holds if `known` does and no byte of `flags` is zero.
        self.flags, self.known = list(flags), known

    def __and__(self, other: Any) -> Verdict:
        if isinstance(other, torch.Tensor):
            other = Verdict([other.view(1).view(torch.uint8)])
        elif not isinstance(other, Verdict):
            other = Verdict([], bool(other))
        return Verdict(self.flags + other.flags, self.known and other.known)

    __rand__ = __and__

    def __bool__(self) -> bool:
        return self.known and all(flags.all() for flags in self.flags)


class Total:
    """The sum of some terms on a device."""

    def __init__(self, terms: torch.Tensor) -> None:
        self.terms = terms

    def __float__(self) -> float:
        return float(self.terms.sum())
