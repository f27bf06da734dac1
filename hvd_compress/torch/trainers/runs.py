"""What passes from one run of a trainer to the next, where they share a compressor.

A run on other weights, as under `model_init`, must find the state as a new job would. Otherwise its
weights would be numbered after the earlier ones, and take their residuals from a checkpoint.
"""

from __future__ import annotations

import dataclasses
import gc
import weakref

import torch

from ...compressors import Compressor
from ...exchange import Runtime


@dataclasses.dataclass
class _History:
    #: The keys of weights that may still be trained outside a run.
    others: set[str]
    weights: list[weakref.ref[torch.Tensor]] = dataclasses.field(default_factory=list)
    #: Whether the last run is a loop of the user's, which may go on beside the next.
    open_ended: bool = False


_HISTORIES: weakref.WeakKeyDictionary[Runtime, _History] = weakref.WeakKeyDictionary()


def begin(compression: Compressor, model: torch.nn.Module, open_ended: bool) -> bool:
    """Drop the state of other weights, and say whether it did."""
    runtime = compression._runtime
    history = _HISTORIES.setdefault(runtime, _History(runtime.names.given()))
    before, history.weights = history.weights, list(map(weakref.ref, model.parameters()))
    may_go_on, history.open_ended = history.open_ended, open_ended
    if not before or {id(w()) for w in before} == {id(w()) for w in history.weights}:
        return False
    keys = runtime.names.given().union(runtime.store.declared) - history.others
    if may_go_on:
        # Accelerate has no call that must end a run, so only a freed model shows that one is over.
        gc.collect()
        if any(weight() is not None for weight in before):
            history.others |= keys
            return False
    compression._undecided.conclude()
    runtime.store.forget(keys)
    runtime.names.forget(keys)
    return True
