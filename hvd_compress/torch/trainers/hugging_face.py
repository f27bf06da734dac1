"""Hugging Face's `Trainer`, which makes DDP or FSDP2 inside `train`.

No callback is told which folder a run resumes from, and `on_save` comes only after older
checkpoints are deleted. So the state follows the two methods that save and load the optimizer's.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ... import checkpoint
from ...compressors import Compressor
from ...seams import internals
from ..models import replicated_parts
from . import accelerator
from .attachment import Attachment, wrap

FILE = "compression.hvdc"
_SAVE, _LOAD = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


def attach(compression: Compressor, trainer: Any) -> None:
    accelerator.check(trainer.accelerator)
    internals.check("transformers", "transformers")
    callback = CompressionCallback(Attachment(compression, trainer), trainer)
    for name, ours in (("train", callback.train), (_SAVE, callback.save), (_LOAD, callback.load)):
        wrap(trainer, name, ours)
    trainer.callback_handler.callbacks.insert(0, callback)  # Ahead of those that report the logs.


class CompressionCallback(TrainerCallback):
    def __init__(self, attachment: Attachment, trainer: Any) -> None:
        self._attachment, self._trainer = attachment, trainer

    def train(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """An earlier `evaluate` has marked the model as prepared, and it would never get DDP."""
        model = self._trainer.model_wrapped
        if self._trainer.accelerator.num_processes > 1 and not replicated_parts(model):
            vars(model).pop("_is_accelerate_prepared", None)
        return original(*args, **kwargs)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trainer = self._trainer
        if trainer.accelerator.num_processes == 1:
            self._attachment.stay_alone()
        else:
            self._attachment.begin_run(trainer.model_wrapped)
            self._attachment.serve(trainer.model_wrapped, [trainer.optimizer])

    def on_log(self, args: object, state: Any, control: object, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            figures = self._attachment.logs()
            logs.update(figures)
            state.log_history[-1].update(figures)  # The trainer has already copied the logs.

    def save(self, original: Callable[[str], None], output_dir: str) -> None:
        original(output_dir)
        if self._attachment.distributed:
            checkpoint.save(self._attachment.compression, Path(output_dir, FILE))

    def load(self, original: Callable[..., None], *args: str | None, **kwargs: str | None) -> None:
        original(*args, **kwargs)
        (folder,) = *args, *kwargs.values()
        self.on_train_begin()
        if folder is not None and self._attachment.distributed:
            file = Path(folder, FILE)
            self._attachment.resume(lambda: file, file)
