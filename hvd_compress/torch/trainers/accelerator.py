"""Accelerate's `Accelerator`, which makes DDP or FSDP2 in `prepare`.

Many programs call `save_state` on the main process alone. So each rank writes a file of its own,
as Accelerate does for random states, and saving waits for no other rank.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...compressors import Compressor
from ...seams import internals
from ...transport.torch_distributed import connect
from ..models import is_replicated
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
    wrap(accelerator, "log", hooks.log)
    if accelerator.num_processes == 1:
        hooks.attachment.stay_alone()
    else:
        accelerator.register_save_state_pre_hook(hooks.save)
        accelerator.register_load_state_pre_hook(hooks.load)


def check(accelerator: Any) -> None:
    """Refuse the ways of distributing that leave no gradients to us."""
    internals.check("accelerate", "accelerate")
    kind = accelerator.distributed_type.name
    if kind in _ENGINES:
        raise refuse(_ENGINES[kind])
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise refuse("The first FSDP (fsdp_version=1)")
    if getattr(accelerator.parallelism_config, "tp_enabled", False):
        raise refuse("Tensor parallelism")
    hook = getattr(accelerator.ddp_handler, "comm_hook", None)
    if hook is not None and hook.name != "NO":
        raise ValueError(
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

    def _serve(self, prepared: Sequence[object]) -> None:
        self._models += [weakref.ref(item) for item in prepared if is_replicated(item)]
        for model in [reference() for reference in self._models]:
            # A frozen model, such as a teacher, may be sharded too.
            if model is not None and any(p.requires_grad for p in model.parameters()):
                if not self.attachment.distributed:
                    self.attachment.begin_run(model, self._accelerator.scaler, open_ended=True)
                self.attachment.serve(model, self._accelerator._optimizers)

    def log(
        self, original: Callable[..., None], values: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        original({**self.attachment.logs(), **values}, *args, **kwargs)

    def save(self, models: object, weights: object, folder: str) -> None:
        self._unregister()
        torch.save(self.attachment.compression.state_dict(), self._own_file(folder))

    def load(self, models: object, folder: str) -> None:
        self._unregister()
        everyone, path = connect(None, self._accelerator.device), self._own_file(folder)
        steps, failure = None, ""
        try:
            if path.exists():
                self.attachment.compression.load_state_dict(
                    state := torch.load(path, weights_only=True)
                )
                steps = max((tensor["step"] for tensor in state["tensors"].values()), default=0)
        except Exception as error:
            failure = f"cannot load {path}: {error}"
        others = any(Path(folder).glob("compression-*-of-*.pt"))
        counts, failures, any_at_all = zip(
            *everyone.gather_json(__name__, [steps, failure, others])
        )
        if any(failures):
            raise ValueError(f"{max(failures)} To resume without that state, delete those files.")
        if None in counts or len(set(counts)) > 1:  # An earlier save may have left some files.
            self.attachment.start_afresh(folder)
            if any(any_at_all) and everyone.rank == 0:
                warnings.warn(
                    f"{folder} lacks the compressor's state of one step for all {everyone.size} "
                    "ranks, so the residuals start from zero. To keep them, call save_state on "
                    "all ranks, and resume on as many.",
                    stacklevel=2,
                )

    def _unregister(self) -> None:
        """`register_for_checkpointing` would give one rank's state to all."""
        objects = self._accelerator._custom_objects
        objects[:] = [item for item in objects if item is not self.attachment.compression]

    def _own_file(self, folder: str) -> Path:
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        return Path(folder, f"compression-{rank}-of-{ranks}.pt")
