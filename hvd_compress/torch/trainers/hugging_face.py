"""Hugging Face's `Trainer`, which makes DDP or FSDP2 inside `train`.

No callback is told which folder a run resumes from, and `on_save` comes only after older
checkpoints are deleted. So the state follows the two methods that save and load the optimizer's.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ... import checkpoint
from ...compressors import Compressor
from . import accelerator
from .attachment import Attachment, after, method_of

FILE = "compression.hvdc"
_SAVE, _LOAD = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"


def attach(compression: Compressor, trainer: Any) -> None:
    accelerator.check(trainer.accelerator)
    for name in (_SAVE, _LOAD):
        method_of(trainer, name)
    callback = CompressionCallback(Attachment(compression, trainer), trainer)
    after(trainer, _SAVE, callback.save)
    after(trainer, _LOAD, callback.load)
    trainer.callback_handler.callbacks.insert(0, callback)  # Ahead of those that report the logs.


class CompressionCallback(TrainerCallback):
    def __init__(self, attachment: Attachment, trainer: Any) -> None:
        self._attachment, self._trainer = attachment, trainer

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trainer = self._trainer
        if trainer.accelerator.num_processes == 1:
            self._attachment.stay_alone()
        else:
            scaler = trainer.accelerator.scaler
            self._attachment.serve(trainer.model_wrapped, [trainer.optimizer], scaler)

    def on_log(self, args: object, state: Any, control: object, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            figures = self._attachment.logs()
            logs.update(figures)
            state.log_history[-1].update(figures)  # The trainer has already copied the logs.

    def save(self, output_dir: str) -> None:
        if self._attachment.distributed:
            checkpoint.save(self._attachment.compression, Path(output_dir, FILE))

    def load(self, folder: str | None = None, **kwargs: str | None) -> None:
        folder = kwargs.get("checkpoint", folder)
        self.on_train_begin()
        if folder is None or not self._attachment.distributed:
            return
        try:
            checkpoint.load(self._attachment.compression, Path(folder, FILE))
        except FileNotFoundError:
            self._attachment.start_afresh(folder)
        except ValueError as error:
            raise ValueError(f"{error} To resume without that state, delete the file.") from error
