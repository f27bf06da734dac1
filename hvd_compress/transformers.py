"""The callback that a config can name, for Hugging Face's `Trainer`."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

from transformers import Trainer, TrainerCallback

from .torch.trainers import hugging_face
from .torch.trainers.named import Named


class CompressionCallback(Named, TrainerCallback):
    """Compresses the gradients, as `attach` does.

    `compression` is a codec with its options, such as "sketch,ratio=100", or a config.
    """

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        hugging_face.attach(self.compression, _caller()["self"])

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """This is the first that a callback hears if `add_callback` has brought it."""
        if not self.serves(trainer := (names := _caller())["self"]):
            hooks = hugging_face.add_hooks(self.compression, trainer)
            hooks.resume(names["resume_from_checkpoint"])


def _caller() -> dict[str, Any]:
    """The names in the trainer's method that has called. A callback is never given its trainer."""
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    methods = [names for names in frames if isinstance(names.get("self"), Trainer)]
    return next((names for names in methods if "resume_from_checkpoint" in names), methods[0])
