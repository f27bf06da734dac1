"""Runs several models' calls at the end of a backward pass, in an order that all ranks share.

Autograd runs callbacks in the order that they were queued. Models may get their last gradients in
another order on each rank, and each rank would then wait in a different model's exchange.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch


class _Ending:
    def __init__(self) -> None:
        self.calls: dict[int, Callable[[], None]] = {}

    def run(self) -> None:
        while self.calls:
            self.calls.pop(max(self.calls))()


#: By backward pass. Only autograd keeps them alive, so a pass that fails leaves none behind.
_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def call_after_backward(number: int, call: Callable[[], None]) -> None:
    """The highest number goes first. Each comes before any callback that is queued after it."""
    ending = _endings.setdefault(torch._C._current_graph_task_id(), _Ending())
    ending.calls[number] = call
    torch.autograd.Variable._execution_engine.queue_callback(ending.run)
