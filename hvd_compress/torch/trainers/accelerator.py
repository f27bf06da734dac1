"""Accelerate's `Accelerator`, which makes DDP or FSDP2 in `prepare`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...checkpoint import companion
from ...compressors import Compressor
from ...policies.rules import UnservedError
from ...seams import internals
from ..models import is_replicated, is_trained
from . import rank_files
from .attachment import Attachment, refuse, wrap

_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def attach(compression: Compressor, accelerator: Any) -> None:
    check(accelerator)
    if accelerator._models:
        raise ValueError(
            "this Accelerator has already prepared a model. Call attach before prepare, or pass it "
            "the prepared model and the optimizer."
        )
    hooks = _Hooks(Attachment(compression, accelerator), accelerator)
    for name in ("prepare", "prepare_model", "prepare_optimizer"):
        wrap(accelerator, name, hooks.prepare)
    wrap(accelerator, "backward", hooks.backward)
    wrap(accelerator, "log", hooks.log)
    if accelerator.is_main_process:
        compression._runtime.expect_compression()
    if accelerator.num_processes == 1:
        hooks.attachment.stay_alone()
    else:
        wrap(accelerator, "save_state", hooks.save)
        wrap(accelerator, "load_state", hooks.load)
        for name in ("wait_for_everyone", "end_training"):
            wrap(accelerator, name, hooks.attachment.meet_first)


def check(accelerator: Any) -> None:
    """Refuse the ways of distributing that leave no gradients to us."""
    internals.check("accelerate", "accelerate")
    kind = accelerator.distributed_type.name
    if kind in _ENGINES:
        raise refuse(_ENGINES[kind])
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise refuse("The first FSDP (fsdp_version=1)")
    if getattr(accelerator.parallelism_config, "tp_enabled", False):
        raise UnservedError(
            "Accelerate's tensor parallelism is not served. Call fully_shard yourself."
        )
    hook = getattr(accelerator.ddp_handler, "comm_hook", None)
    if hook is not None and hook.name != "NO":
        raise UnservedError(
            f"DDP takes only one communication hook, and comm_hook={hook.name} is already in "
            "place. Leave it out of DistributedDataParallelKwargs."
        )


class _Hooks:
    def __init__(self, attachment: Attachment, accelerator: Any) -> None:
        self.attachment, self._accelerator = attachment, accelerator
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self._preparing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, (self.attachment, self._accelerator)

    def prepare(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """`prepare` calls the other two, and only it sees a model together with its optimizer."""
        nested, self._preparing = self._preparing, True
        try:
            prepared = original(*args, **kwargs)
        finally:
            self._preparing = nested
        if not nested and self._accelerator.num_processes > 1:
            self._serve(prepared if isinstance(prepared, (tuple, list)) else [prepared])
        return prepared

    def _serve(self, prepared: Sequence[Any]) -> None:
        self._models += [weakref.ref(item) for item in prepared if is_replicated(item)]
        for model in [each for reference in self._models if (each := reference()) is not None]:
            if is_trained(model) and not self.attachment.distributed:
                self.attachment.begin_run(model, open_ended=True)
            self.attachment.serve(model, self._accelerator._optimizers)

    def backward(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self.attachment.serve_thawed(self._accelerator._optimizers)
        original(*args, **kwargs)

    def log(
        self, original: Callable[..., None], values: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        original({**self.attachment.logs(), **values}, *args, **kwargs)

    def save(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Accelerate's own files come first, so that ours cannot stand in their way."""
        self._unregister()
        self.attachment.meet_if_all_come()
        folder = original(*args, **kwargs)
        if not self.attachment.compression._runtime.displaced:
            with companion.saving():
                rank_files.save(self.attachment.compression, Path(folder))
        return folder

    def load(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Only a hook is told which folder Accelerate has chosen, before the weights are loaded."""
        self._unregister()
        folders: list[Path] = []
        register = self._accelerator.register_load_state_pre_hook
        with register(lambda models, folder: folders.append(Path(folder))):
            result = original(*args, **kwargs)
        if not self.attachment.compression._runtime.displaced:
            load = functools.partial(rank_files.load, self.attachment.compression, *folders)
            self.attachment.resume(load, folders[0] / rank_files.PATTERN)
        return result

    def _unregister(self) -> None:
        """`register_for_checkpointing` would give one rank's state to all."""
        objects = self._accelerator._custom_objects
        objects[:] = [item for item in objects if item is not self.attachment.compression]
