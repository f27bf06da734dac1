"""Lightning's `Fabric`, which makes DDP or FSDP2 in `setup` and leaves the loop to its user."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compressors import Compressor
from ...policies.rules import UnservedError
from ...seams import internals
from ..loops.optimizers import require_own
from ..models import replicated_parts
from .attachment import Attachment, refuse, too_late, wrap

_PACKAGES = {"lightning": "lightning.fabric", "lightning_fabric": "lightning_fabric"}
_ENGINES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDPStrategy, which is the first FSDP,",
    "XLAStrategy": "XLA",
    "XLAFSDPStrategy": "XLA",
}


def attach(compression: Compressor, fabric: Any) -> None:
    internals.check("fabric", _PACKAGES[internals.package_of(type(fabric))])
    check_strategy(fabric.strategy)
    if fabric._models_setup:
        raise too_late("Fabric", "before setup, or with the model and optimizer that setup gave")
    hooks = _Hooks(attachment := Attachment(compression, fabric))
    for name in ("setup", "setup_module", "setup_optimizers"):
        wrap(fabric, name, hooks.set_up)
    wrap(fabric, "backward", hooks.backward)
    wrap(fabric, "save", attachment.meet_first)


def is_module(model: object) -> bool:
    """Whether `setup` has given it."""
    return type(model).__name__ == "_FabricModule"


def attach_module(compression: Compressor, module: Any, optimizers: Sequence[Any]) -> None:
    check_strategy(module._strategy)
    require_own(optimizers, list(module.parameters()))
    attachment = Attachment(compression, module)
    _serve(attachment, module, optimizers)
    if not (attachment.distributed or _is_alone(module)):
        raise ValueError("no weight of this model is trainable; call attach once some are")


def check_strategy(strategy: object) -> None:
    """Refuse the strategies, of Fabric's or of the `Trainer`'s, that leave no gradients to us."""
    for kind in type(strategy).__mro__:
        if kind.__name__ in _ENGINES:
            raise refuse(_ENGINES[kind.__name__])
    if getattr(strategy, "_ddp_comm_hook", None) is not None:
        raise UnservedError(
            "DDP takes only one communication hook, and the strategy's ddp_comm_hook is already "
            "in place. Leave it out."
        )


class _Hooks:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        #: In the order of their `setup`, which is the same on all ranks.
        self._modules: weakref.WeakKeyDictionary[torch.nn.Module, None] = (
            weakref.WeakKeyDictionary()
        )
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        """Fabric pickles itself for the processes that it spawns, before any `setup`."""
        return _Hooks, (self._attachment,)

    def set_up(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        result = original(*args, **kwargs)
        for item in result if isinstance(result, tuple) else [result]:
            if is_module(item):
                self._modules[item] = None
            elif hasattr(item, "param_groups"):
                self._optimizers.add(item.optimizer)
        for module in self._modules:
            _serve(self._attachment, module, list(self._optimizers))
        return result

    def backward(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._attachment.serve_thawed(list(self._optimizers))
        original(*args, **kwargs)


def _serve(attachment: Attachment, module: Any, optimizers: Sequence[Any]) -> None:
    if _is_alone(module):
        attachment.stay_alone()
        return
    for part in replicated_parts(module) or [module]:
        attachment.serve(part, optimizers)


def _is_alone(module: Any) -> bool:
    return bool(module._strategy.world_size == 1)
