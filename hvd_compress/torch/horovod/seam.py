"""The seam in `horovod.torch`: an optimizer with one of our compressors gets a `Synchronizer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import horovod.torch as hvd
import torch
from horovod.torch.optimizer import _DistributedAdasumOptimizer, _DistributedOptimizer

from ... import seams
from ...compressors import compressor_of, is_ours
from ...policies.rules import OP_REFUSAL
from ...seams import internals
from ...transport import horovod_unnamed
from ..loops.scalers import GradScaler
from .local import LocalOptimizer
from .owners import owner_of
from .synchronizer import Synchronizer


def install(module: ModuleType) -> None:
    @seams.wrap(_DistributedOptimizer, "__init__", "compression op sparse_as_dense process_set")
    def initialise(
        original: seams.Original, optimizer: _DistributedOptimizer, *args: object, **kwargs: object
    ) -> None:
        original(optimizer, *args, **kwargs)
        if is_ours(optimizer._compression):
            internals.check("horovod.torch", "torch")
            # At size 1 Horovod makes this class for Adasum too, and nothing is reduced.
            if optimizer.op not in (hvd.Average, hvd.Sum) and hvd.size() > 1:
                raise ValueError(OP_REFUSAL)
            group = "torch", optimizer.process_set.process_set_id
            compression = compressor_of(optimizer._compression, group)
            kind = LocalOptimizer if compression._runtime.options.local_steps else Synchronizer
            optimizer._hvd_compress = kind(optimizer, compression)
            horovod_unnamed.install()
            _install_scaler()

    @seams.wrap(_DistributedOptimizer, "_register_hooks", "self")
    def register_hooks(original: seams.Original, optimizer: _DistributedOptimizer) -> None:
        if not is_ours(optimizer._compression):
            original(optimizer)

    @seams.wrap(_DistributedOptimizer, "synchronize", "self")
    def synchronize(original: seams.Original, optimizer: _DistributedOptimizer) -> None:
        ours = _synchronizer(optimizer)
        ours.synchronize() if ours else original(optimizer)

    @seams.wrap(_DistributedOptimizer, "zero_grad", "self")
    def zero_grad(original: seams.Original, optimizer: _DistributedOptimizer) -> None:
        if ours := _synchronizer(optimizer):
            ours.zero_grad()
        original(optimizer)

    @seams.wrap(_DistributedOptimizer, "load_state_dict", "self")
    def load_state_dict(
        original: seams.Original, optimizer: _DistributedOptimizer, *args: object, **kwargs: object
    ) -> None:
        if ours := _synchronizer(optimizer):
            ours.reset()
        original(optimizer, *args, **kwargs)

    @seams.wrap(_DistributedOptimizer, "step", "closure")
    def step(
        original: seams.Original,
        optimizer: _DistributedOptimizer,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        ours, update = _synchronizer(optimizer), functools.partial(original, optimizer)
        return ours.step(update, closure) if ours else update(closure)

    @seams.wrap(_DistributedAdasumOptimizer, "__init__", "compression")
    def refuse_adasum(original: seams.Original, *args: object, **kwargs: object) -> None:
        if is_ours(seams.arguments(original, *args, **kwargs)["compression"]):
            raise ValueError(OP_REFUSAL)
        original(*args, **kwargs)


@functools.cache
def _install_scaler() -> None:
    """Both `unscale_` and `step` of a GradScaler first look at the gradients in this method."""

    @seams.wrap(GradScaler, "_unscale_grads_", "optimizer")
    def unscale(
        original: seams.Original,
        scaler: object,
        optimizer: _DistributedOptimizer,
        *args: object,
        **kwargs: object,
    ) -> Any:
        if ours := _synchronizer(optimizer) or owner_of(optimizer):
            ours.before_unscale(scaler)
        return original(scaler, optimizer, *args, **kwargs)


def _synchronizer(optimizer: torch.optim.Optimizer) -> Synchronizer | LocalOptimizer | None:
    return vars(optimizer).get("_hvd_compress")
