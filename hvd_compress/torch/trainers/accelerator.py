"""Accelerate's `Accelerator`, which makes DDP or FSDP2 in `prepare`.

Many programs call `save_state` on the main process alone. So each rank writes a file of its own,
as Accelerate does for random states, and saving waits for no other rank.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import checkpoint
from ...checkpoint.archive import from_state_dicts
from ...compressors import Compressor
from ...seams import internals
from ...transport.agreement import together
from ...transport.torch_distributed import connect
from ..models import is_replicated, is_trained
from .attachment import Attachment, refuse, wrap

_FILES = "compression-*-of-*.pt"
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
        self._frozen: list[weakref.ref[torch.nn.Module]] = []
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
        self._frozen = []
        for model in [each for reference in self._models if (each := reference()) is not None]:
            if not is_trained(model):  # A frozen model, such as a teacher, may be sharded too.
                self._frozen.append(weakref.ref(model))
            else:
                if not self.attachment.distributed:
                    self.attachment.begin_run(model, open_ended=True)
                self.attachment.serve(model, self._accelerator._optimizers)

    def backward(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        if any(is_trained(reference()) for reference in self._frozen):
            self._serve([])
        original(*args, **kwargs)

    def log(
        self, original: Callable[..., None], values: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        original({**self.attachment.logs(), **values}, *args, **kwargs)

    def save(self, models: object, weights: object, folder: str) -> None:
        self._unregister()
        compression, own = self.attachment.compression, self._own_file(folder)
        sharding = compression._runtime.store.sharding
        extra = {"sharding": sharding.describe()} if sharding else {}
        torch.save({**compression.state_dict(), **extra}, own)
        for file in Path(folder).glob(_FILES):  # Those of another job size are of older weights.
            if _ranks_of(file) != _ranks_of(own):
                file.unlink(missing_ok=True)

    def load(self, models: object, folder: str) -> None:
        """Ranks read their own files if they can, since hosts need not share the folder."""
        self._unregister()
        everyone, own = connect(None, self._accelerator.device), self._own_file(folder)
        with checkpoint.explained(name := Path(folder, _FILES)):
            with together(everyone):
                state = _read(own) if own.exists() else None
            steps = set(everyone.gather_json(__name__, state and _step_of(state)))
            if state and len(steps) == 1:
                with together(everyone):
                    self.attachment.compression.load_state_dict(state)
                return
        self.attachment.resume(lambda: from_state_dicts(_all_states(folder)), name)

    def _unregister(self) -> None:
        """`register_for_checkpointing` would give one rank's state to all."""
        objects = self._accelerator._custom_objects
        objects[:] = [item for item in objects if item is not self.attachment.compression]

    def _own_file(self, folder: str) -> Path:
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        return Path(folder, f"compression-{rank}-of-{ranks}.pt")


def _ranks_of(file: Path) -> str:
    return file.stem.rpartition("-")[2]


def _step_of(state: dict[str, Any]) -> int:
    return max((tensor["step"] for tensor in state["tensors"].values()), default=0)


def _read(file: Path) -> dict[str, Any]:
    try:
        _step_of(state := torch.load(file, weights_only=True))
    except Exception as error:
        raise ValueError(f"cannot load {file}: {error}.") from error
    return state


def _all_states(folder: str) -> Iterator[dict[str, Any]]:
    """Those of the ranks that saved last, one at a time."""
    firsts = sorted(Path(folder).glob("compression-0-of-*.pt"), key=lambda f: f.stat().st_mtime)
    ranks, steps = int(_ranks_of(firsts[-1])) if firsts else 1, set()
    for rank in range(ranks):
        if (file := Path(folder, f"compression-{rank}-of-{ranks}.pt")).exists():
            steps.add(_step_of(state := _read(file)))
        # Shards can be put together only if the file says how the weights were cut.
        if not file.exists() or len(steps) > 1 or ("shard" in state and "sharding" not in state):
            raise FileNotFoundError("not every rank saved this step. Call save_state on all ranks.")
        yield state
