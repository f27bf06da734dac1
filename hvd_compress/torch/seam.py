"""The seam in `horovod.torch`: an optimizer with one of our compressors gets a `Reducer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
from horovod.torch.optimizer import _DistributedAdasumOptimizer, _DistributedOptimizer

from .. import seams
from ..compressors import compressor_of, is_ours
from ..exchange.runtime import OP_REFUSAL
from . import unnamed
from .reducer import Reducer


def install() -> None:
    @seams.wrap(_DistributedOptimizer, "__init__", "compression op sparse_as_dense process_set")
    def initialise(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if is_ours(optimizer._compression):
            # At size 1 Horovod makes this class for Adasum too, and nothing is reduced.
            if optimizer.op not in (hvd.Average, hvd.Sum) and hvd.size() > 1:
                raise ValueError(OP_REFUSAL)
            group = "torch", optimizer.process_set.process_set_id
            runtime = compressor_of(optimizer._compression, group)._runtime
            optimizer._hvd_compress = Reducer(optimizer, runtime)
            unnamed.install()

    @seams.wrap(_DistributedOptimizer, "_register_hooks", "self")
    def register_hooks(original: Any, optimizer: Any) -> None:
        if not is_ours(optimizer._compression):
            original(optimizer)

    @seams.wrap(_DistributedOptimizer, "synchronize", "self")
    def synchronize(original: Any, optimizer: Any) -> None:
        reducer = _reducer(optimizer)
        reducer.synchronize() if reducer else original(optimizer)

    @seams.wrap(_DistributedOptimizer, "load_state_dict", "self")
    def load_state_dict(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if reducer := _reducer(optimizer):
            reducer.reset()
        original(optimizer, *args, **kwargs)

    @seams.wrap(_DistributedOptimizer, "step", "closure")
    def step(original: Any, optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        reducer = _reducer(optimizer)
        if not (reducer and optimizer._should_synchronize):
            return original(optimizer, closure)

        # Horovod reduces before it calls a closure, and so applies that closure's local gradients.
        def reduced() -> Any:
            loss = closure() if closure else None
            if not reducer.holds_means():
                optimizer.synchronize()
            optimizer._synchronized = False
            return loss

        with optimizer.skip_synchronize():
            if closure is None:
                reduced()
            return original(optimizer, closure and reduced)

    @seams.wrap(_DistributedAdasumOptimizer, "__init__", "compression")
    def refuse_adasum(original: Any, *args: Any, **kwargs: Any) -> None:
        if is_ours(seams.arguments(original, *args, **kwargs)["compression"]):
            raise ValueError(OP_REFUSAL)
        original(*args, **kwargs)


def _reducer(optimizer: Any) -> Reducer | None:
    return vars(optimizer).get("_hvd_compress")
