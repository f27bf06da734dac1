"""Which weights take no part in a step of Horovod's optimizer.

A weight that is frozen between `backward()` and `step()` still takes that step. A rank that has
had no backward pass cannot tell that from one that was frozen before, so it asks the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from ...state import TensorSpec
from ...transport.group import Group
from ..loops.loop import is_blank

#: The name of the fact that ranks compare in each step.
FROZEN = "the weights that are frozen"


class Frozen:
    def __init__(self) -> None:
        #: The ids of the weights that were frozen when the step's first backward pass ran.
        self._in_backward: set[int] = set()
        #: The keys of the weights that look frozen to this rank alone.
        self._apparent: list[str] = []
        #: What looked frozen the last time that this rank had to ask, and the answer.
        self._asked: tuple[list[str], list[str]] = [], []

    def note_backward(self, parameters: Iterable[torch.Tensor]) -> None:
        self._in_backward = {id(p) for p in parameters if not p.requires_grad}

    def find(
        self, parameters: Sequence[torch.Tensor], specs: Sequence[TensorSpec], after_backward: bool
    ) -> list[int]:
        """The indices of the frozen ones among these."""
        frozen = [i for i, p in enumerate(parameters) if not p.requires_grad and is_blank(p.grad)]
        if after_backward:
            frozen = [i for i in frozen if id(parameters[i]) in self._in_backward]
        self._apparent = [specs[i].key for i in frozen]
        if not after_backward and self._apparent == self._asked[0]:
            answer = set(self._asked[1])
            return [i for i in frozen if specs[i].key in answer]
        return frozen

    def settle(self, group: Group, after_backward: bool, may_retry: bool) -> bool:
        """For all ranks, once they have disagreed. It says whether another attempt will agree."""
        own = [after_backward, may_retry, self._apparent]
        everyone = group.gather_json("hvd_compress.frozen", own)
        knowing, retrying, seen = zip(*everyone)
        agreed, *others = [keys for knows, keys in zip(knowing, seen) if knows] or seen
        if any(set(keys) != set(agreed) for keys in others):
            return False
        if not (all(retrying) and all(set(agreed) <= set(keys) for keys in seen)):
            return False
        self._asked = self._apparent, agreed
        return True
