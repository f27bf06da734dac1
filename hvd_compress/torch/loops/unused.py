"""Finds the weights that no rank has used in a step. DDP leaves their gradients as they were."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...transport.torch_distributed import lend
from .samples import is_blank

# What a rank says of a weight. The largest answer counts.
_IDLE, _OCCUPIED, _USED = range(3)


class Unused(NamedTuple):
    """By index. The `occupied` ones have a gradient from before, which was sent in vain."""

    idle: Sequence[int] = ()
    occupied: Sequence[int] = ()


class Usage:
    """With `views`, a gradient is a view of DDP's bucket, and so gets its mean at any rate."""

    def __init__(self, parameters: Sequence[torch.Tensor], views: bool) -> None:
        self._parameters, self._views = parameters, views
        self._reached: set[int] = set()
        for index, parameter in enumerate(parameters):
            hook = functools.partial(_reach, self._reached, index)
            handle = parameter.register_post_accumulate_grad_hook(hook)
            weakref.finalize(self, handle.remove)

    def ask(
        self, group: dist.ProcessGroup, device: torch.device, joined: bool
    ) -> Callable[[], Unused]:
        """On all ranks, after the last gradient. The result waits for the answer."""
        own = [_IDLE if joined else self._answer(i, p.grad) for i, p in enumerate(self._parameters)]
        self._reached.clear()
        answers = torch.tensor(own, dtype=torch.uint8, device=device)
        work = dist.all_reduce(lend(answers), dist.ReduceOp.MAX, group, async_op=True)

        def result() -> Unused:
            assert work is not None
            work.wait()
            found = list(enumerate(answers.tolist()))
            return Unused(*([i for i, a in found if a == kind] for kind in (_IDLE, _OCCUPIED)))

        return result

    def _answer(self, index: int, gradient: torch.Tensor | None) -> int:
        if index in self._reached or (self._views and gradient is not None):
            return _USED
        return _IDLE if is_blank(gradient) else _OCCUPIED


def _reach(reached: set[int], index: int, parameter: torch.Tensor) -> None:
    reached.add(index)
