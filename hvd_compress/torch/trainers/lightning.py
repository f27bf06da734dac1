"""Lightning's `Trainer`, under either of its package names.

Its checkpoint is one dictionary that rank 0 writes, so every rank's state is gathered into that.
After an error or on SLURM's signal, other ranks may never come to save, and then it is left out.
"""

from __future__ import annotations

import functools
import importlib
import io
from collections.abc import Callable
from typing import Any

import torch

from ... import checkpoint
from ...checkpoint import companion
from ...compressors import Compressor
from ...seams import internals
from ..models import replicated_parts
from .attachment import Attachment, too_late, wrap
from .fabric import check_strategy
from .rendezvous import Rendezvous

KEY = "hvd_compress"
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def attach(compression: Compressor, trainer: Any) -> None:
    package = _PACKAGES[internals.package_of(type(trainer))]
    internals.check("lightning", package)
    check_strategy(trainer.strategy)
    if trainer.state.status == "running" and _has_wrapped(trainer):
        raise too_late("Trainer", "before fit, or in a callback's setup")
    hooks = _make(package, Attachment(compression, trainer))
    trainer.callbacks = [hooks, *trainer.callbacks]  # Lightning may be going through the old list.
    wrap(trainer._signal_connector, "_slurm_sigusr_handler_fn", hooks.requeue)
    wrap(trainer, "save_checkpoint", functools.partial(hooks.save, trainer))


def _has_wrapped(trainer: Any) -> bool:
    """A module may have been sharded before the trainer got it, but has no optimizer then."""
    strategy = trainer.strategy
    return bool(strategy.optimizers and replicated_parts(strategy.model))


def _make(package: str, attachment: Attachment) -> _Hooks:
    hooks: _Hooks = _callback_class(package)(package, attachment)
    return hooks


@functools.cache
def _callback_class(package: str) -> type:
    return type("CompressionCallback", (_Hooks, importlib.import_module(package).Callback), {})


class _Hooks:
    def __init__(self, package: str, attachment: Attachment) -> None:
        self._package, self._attachment = package, attachment
        self._started = self._requeuing = False
        self._rendezvous: Rendezvous | None = None
        self._parts: list[torch.nn.Module] = []
        #: Some strategies restore a checkpoint before they distribute the model, and some after.
        self._restored: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (self._package, self._attachment)

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        self._started, self._restored = False, None

    def on_fit_start(self, trainer: Any, pl_module: object) -> None:
        if trainer.world_size == 1:
            self._attachment.stay_alone()
            return
        self._rendezvous = Rendezvous()
        self._attachment.begin_run(trainer.strategy.model)
        # Under FSDP2 the LightningModule is not sharded itself, but holds modules that are.
        self._parts = replicated_parts(trainer.strategy.model) or [trainer.strategy.model]
        for part in self._parts:
            self._attachment.serve(part, trainer.optimizers)
        self._started = True
        self._load(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: object) -> None:
        """Lightning holds the exchange back while it accumulates under DDP, but not under FSDP2."""
        self._attachment.serve_thawed(trainer.optimizers)
        for part in self._sharded(pl_module):
            part.set_requires_all_reduce(not trainer.fit_loop._should_accumulate())

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        """A part that the last batch of a step has not used still holds the earlier ones' sum."""
        for part in self._sharded(pl_module):
            from ..fsdp.seam import exchange_pending  # Older releases of PyTorch have no FSDP2.

            exchange_pending(part)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: object) -> None:
        if trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self._attachment.logs(), batch_size=1)

    def on_validation_start(self, trainer: Any, pl_module: object) -> None:
        self._attachment.compression.meet()

    # Other callbacks may put other weights in place as training ends, such as an average.
    on_train_end = on_fit_end = on_validation_start

    def save(
        self, trainer: Any, original: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        if not (trainer.interrupted or self._requeuing):
            self._attachment.compression.meet()
        original(*args, **kwargs)

    def requeue(self, original: Callable[..., None], *args: object) -> None:
        self._requeuing = True
        try:
            original(*args)
        finally:
            self._requeuing = False

    def on_save_checkpoint(self, trainer: Any, pl_module: object, stored: dict[str, Any]) -> None:
        if not (self._attachment.distributed and self._rendezvous):
            return
        with companion.saving():
            if (trainer.interrupted or self._requeuing) and not self._rendezvous.is_complete():
                raise TimeoutError("not all ranks have stopped at this point.")
            checkpoint.save_to(self._attachment.compression, archive := io.BytesIO())
            if archive.tell():  # Only rank 0 has it. `weights_only` loads tensors, but no bytes.
                stored[KEY] = torch.frombuffer(archive.getbuffer(), dtype=torch.uint8)

    def on_load_checkpoint(self, trainer: Any, pl_module: object, stored: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and trainer.world_size > 1:
            self._restored = {KEY: stored.get(KEY)}
            self._load(trainer)

    def _sharded(self, pl_module: Any) -> list[Any]:
        """The parts that are served, and whose passes Lightning accumulates."""
        served = self._attachment.models() if pl_module.automatic_optimization else []
        parts = [part for part in served if hasattr(part, "set_requires_all_reduce")]
        return [part for part in parts if part in self._parts]

    def _load(self, trainer: Any) -> None:
        displaced = self._attachment.compression._runtime.displaced
        if displaced or not (self._started and self._restored):
            return
        archive, self._restored = self._restored[KEY], None

        def stream() -> io.BytesIO:
            if archive is None:
                raise FileNotFoundError("there is no such key")
            return io.BytesIO(archive.cpu().numpy())

        compression, name = self._attachment.compression, f"the key {KEY!r} of {trainer.ckpt_path}"
        self._attachment.resume(lambda: checkpoint.load_from(compression, stream, name), name)
