"""Hugging Face's `Trainer`, which makes DDP or FSDP2 inside `train`.

No callback is told which folder a run resumes from, or of a checkpoint that a signal has asked for.
So the state follows the methods that save and load the optimizer's.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ... import checkpoint
from ...checkpoint import companion
from ...compressors import Compressor
from ...seams import internals
from ..models import replicated_parts
from . import accelerator
from .attachment import Attachment, too_late, wrap
from .rendezvous import CommonStep

FILE = "compression.hvdc"
# After a checkpoint that a signal has asked for, every rank of the trainer looks for this file and
# then removes it. Ranks that leave our save together would race to do so.
_UNFINISHED = "checkpoint-is-incomplete.txt"


def attach(compression: Compressor, trainer: Any) -> None:
    if trainer.is_in_train:
        raise too_late(
            "Trainer", "before train, or add hvd_compress.transformers.CompressionCallback"
        )
    add_hooks(compression, trainer)


def add_hooks(compression: Compressor, trainer: Any) -> Hooks:
    accelerator.check(trainer.accelerator)
    internals.check("transformers", "transformers")
    callback = Hooks(attachment := Attachment(compression, trainer), trainer)
    wrap(trainer, "train", callback.train)
    wrap(trainer, "_save_checkpoint", callback.save)
    wrap(trainer, "_push_from_checkpoint", callback.push)
    wrap(trainer, "_save_optimizer_and_scheduler", callback.note_folder)
    wrap(trainer, "_load_optimizer_and_scheduler", callback.load)
    for name in ("evaluate", "predict"):
        wrap(trainer, name, attachment.meet_first)
    wrap(trainer, "save_model", callback.save_model)
    compression._runtime.saves_within_steps |= trainer.args.enable_jit_checkpoint
    # It goes ahead of those that report the logs. The trainer may be going through the old list.
    trainer.callback_handler.callbacks = [callback, *trainer.callback_handler.callbacks]
    return callback


def allow_ddp(trainer: Any) -> None:
    """An earlier `evaluate` has marked the model as prepared, and it would never get DDP."""
    if trainer.accelerator.num_processes > 1 and not replicated_parts(trainer.model_wrapped):
        vars(trainer.model_wrapped).pop("_is_accelerate_prepared", None)


class _SignalsInStep:
    """Holds back the checkpoint that a signal asks for, until all ranks end the same step.

    The trainer saves at its next callback, and under local steps each host is at another one.
    """

    def __init__(self, trainer: Any) -> None:
        self._common, callbacks = CommonStep(), trainer.callback_handler.callbacks
        self._managers = [each.jit_manager for each in callbacks if hasattr(each, "jit_manager")]
        for manager in self._managers:
            wrap(manager, "_enable_checkpoint", lambda original: self._common.ask())

    def end_step(self) -> None:
        if self._common.end_step():
            for manager in self._managers:
                manager.is_checkpoint_requested = True


class Hooks(TrainerCallback):
    def __init__(self, attachment: Attachment, trainer: Any) -> None:
        self._attachment, self._trainer = attachment, trainer
        #: Where the checkpoint that is being saved has the optimizer's state, if it has any.
        self._folder: Path | None = None
        self._signals: _SignalsInStep | None = None

    def train(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        allow_ddp(self._trainer)
        return original(*args, **kwargs)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trainer = self._trainer
        if trainer.accelerator.num_processes == 1:
            self._attachment.stay_alone()
        else:
            self._attachment.begin_run(trainer.model_wrapped)
            self._attachment.serve(trainer.model_wrapped, [trainer.optimizer])
            options = self._attachment.compression._runtime.options
            if options.local_steps and trainer.args.enable_jit_checkpoint:
                self._signals = self._signals or _SignalsInStep(trainer)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._signals:
            self._signals.end_step()

    def on_epoch_end(self, args: object, state: object, control: Any, **kwargs: object) -> None:
        """`on_train_end` comes only after the best model has been loaded."""
        if control.should_training_stop:
            self._attachment.compression.meet()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._attachment.compression.meet()

    def on_log(self, args: object, state: Any, control: object, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            figures = self._attachment.logs()
            logs.update(figures)
            state.log_history[-1].update(figures)  # The trainer has already copied the logs.

    def save(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        """The trainer's own files come first, so that a kill within ours leaves them whole."""
        self._folder = None
        self._attachment.compression.meet()
        original(*args, **kwargs)
        if self._folder:
            (self._folder / _UNFINISHED).unlink(missing_ok=True)
        self._save_state()

    def save_model(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._attachment.meet_if_all_come()
        original(*args, **kwargs)

    def push(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        """The upload of a checkpoint starts before `save` has ended."""
        self._save_state()
        original(*args, **kwargs)

    def _save_state(self) -> None:
        folder, self._folder = self._folder, None
        if folder and self._attachment.distributed:
            with companion.saving():
                checkpoint.save(self._attachment.compression, folder / FILE)

    def note_folder(self, original: Callable[[str], None], output_dir: str) -> None:
        original(output_dir)
        self._folder = Path(output_dir)

    def load(self, original: Callable[..., None], *args: str | None, **kwargs: str | None) -> None:
        original(*args, **kwargs)
        self.resume(*args, *kwargs.values())

    def resume(self, folder: str | None) -> None:
        self.on_train_begin()
        if folder is not None and self._attachment.distributed:
            compression, file = self._attachment.compression, Path(folder, FILE)
            self._attachment.resume(lambda: checkpoint.load(compression, file), file)
