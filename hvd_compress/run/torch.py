"""The calls by which a PyTorch script starts to train. Each takes the original function first."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as add_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as add_pre_hook

from ..policies.rules import UnservedError
from ..seams import Original
from ..torch import attach, ddp
from ..torch.loops.loop import Loop
from ..torch.loops.optimizers import trains_any
from ..torch.models import FIRST_FSDP, attach_model, is_replicated, is_trained
from ..torch.trainers.attachment import attached_to
from .job import current

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
#: The loops whose compressors need an optimizer's settings before its first step.
_awaiting: weakref.WeakKeyDictionary[torch.nn.Module, Loop] = weakref.WeakKeyDictionary()
_sharded: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def make_optimizer(original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _time_steps()
    _optimizers.add(optimizer)
    for model, loop in list(_awaiting.items()):
        if trains_any(optimizer, model.parameters()):
            loop.optimizers.add(optimizer, warn=False)


def make_ddp(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _serve(model)


def register_hook(original: Original, model: Any, state: object, hook: Any) -> None:
    if not ddp.is_our_hook(hook):
        name = getattr(getattr(hook, "func", hook), "__name__", "a hook")
        current().keep_own(f"{name} for DDP")
    if not ddp.replace_provisional(model, state, hook):
        original(model, state, hook)


def register_built_in_hook(original: Original, model: Any, comm_hook_type: Any) -> None:
    """DDP takes only one hook, so ours can give way only to this one's twin in Python."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
    register_hook(lambda *_: original(model, comm_hook_type), model, model.process_group, hook)


def replicate(original: Original, state: Any, /, *args: Any, **kwargs: Any) -> None:
    """Its DDP has been served already, but with numbers in the place of the weights' names."""
    is_new = not state.has_initialized
    original(state, *args, **kwargs)
    if is_new and is_replicated(state.module):
        _serve(state.module)


def start_fsdp(original: Original, state: Any) -> None:
    """This runs before each forward pass. Only the first shows which module is the root."""
    original(state)
    if state._is_root and torch.is_grad_enabled():
        from ..torch.fsdp.seam import installed_in  # Older releases of PyTorch have no FSDP2.

        if (root := state._modules[0]) not in _sharded and is_trained(root):
            _sharded.add(root)
            if not installed_in(root):
                _serve(root)


def make_first_fsdp(original: Original, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    current().pass_over(FIRST_FSDP)


def make_accelerator(original: Original, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(accelerator, *args, **kwargs)
    _attach_trainer(accelerator)


def train(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dense run needs DDP after an `evaluate` too, or there would be nothing to compare with."""
    from ..torch.trainers.hugging_face import allow_ddp

    _attach_trainer(trainer)
    allow_ddp(trainer)
    return original(trainer, *args, **kwargs)


def fit(original: Original, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike `fit` itself, this runs in the processes that Lightning has spawned."""
    if trainer.state.fn == "fit":
        _attach_trainer(trainer)
    return original(trainer, *args, **kwargs)


def _attach_trainer(trainer: object) -> None:
    if (job := current()).dense or attached_to(trainer):
        return
    try:
        attach(job.compressor(saved=True), trainer)
    except UnservedError as error:
        job.pass_over(str(error))


def _serve(model: torch.nn.Module) -> None:
    _time_steps()  # The optimizer may have come from another process.
    if (job := current()).dense:
        return
    options = (compression := job.compressor())._runtime.options
    needs_settings = options.ef == "corrected" or options.weight_decay
    own = [each for each in _optimizers if needs_settings and trains_any(each, model.parameters())]
    if isinstance(loop := attach_model(compression, model, own), Loop) and needs_settings:
        _awaiting[model] = loop


@functools.cache
def _time_steps() -> None:
    """A step that announces itself again through a base class or a wrapper counts once."""
    begun: list[bool] = []

    @torch.compiler.disable
    def before(*arguments: object) -> None:
        begun[:] = [True]

    @torch.compiler.disable
    def after(optimizer: Optimizer, *arguments: object) -> None:
        if begun and begun.pop():
            current().note_step(optimizer)

    add_pre_hook(before)
    add_post_hook(after)
