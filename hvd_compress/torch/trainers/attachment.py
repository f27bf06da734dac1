"""What a compressor needs from any trainer, and what it gives back."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...checkpoint import companion
from ...compressors import Compressor
from ...policies import rules
from ...stats import ALONE, Stats
from ..loops.loop import Loop
from ..loops.optimizers import trains_any
from ..models import attach_model, unwrapped
from . import runs

_MARK = "_hvd_compress"


class Attachment:
    """Making it claims the trainer, which may have only one."""

    def __init__(self, compression: Compressor, trainer: object) -> None:
        if hasattr(trainer, _MARK):
            raise ValueError(
                f"this {type(trainer).__name__} already has a compressor; call attach once"
            )
        setattr(trainer, _MARK, True)
        self.compression = compression
        self._reset()

    def _reset(self) -> None:
        self._served: weakref.WeakKeyDictionary[torch.nn.Module, Loop] = weakref.WeakKeyDictionary()
        self._reading: Stats | None = None
        #: Whether this process has met other ranks, and so has state to save.
        self.distributed = False

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its trainer for the processes that it spawns."""
        return {"compression": self.compression}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.compression = state["compression"]
        self._reset()

    def stay_alone(self) -> None:
        """For a job of one process, whose model has no replicas."""
        runtime = self.compression._runtime
        rules.refuse_bypass(runtime.options, "the gradients of a single process")
        runtime.ledger.notes["ranks"] = ALONE
        runtime.expect_compression()
        if os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn(
                "several processes were launched, but the trainer runs each alone. Without a GPU, "
                "give Accelerator cpu=True, or TrainingArguments use_cpu=True.",
                stacklevel=2,
            )

    def begin_run(self, model: torch.nn.Module, open_ended: bool = False) -> None:
        """On all ranks, before the model or its parts are served."""
        if runs.begin(self.compression, model, open_ended):
            for loop in self._served.values():  # Their state is gone.
                loop.exchange = None

    def serve(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        """On all ranks, before each run. Of the optimizers it takes those of this model."""
        model = unwrapped(model)
        own = [optimizer for optimizer in optimizers if trains_any(optimizer, model.parameters())]
        if model not in self._served:
            self._served[model] = attach_model(self.compression, model, own)
        for optimizer in own:
            self._served[model].optimizers.add(optimizer, warn=False)
        self.distributed = True

    def logs(self) -> dict[str, float]:
        """The figures of the steps since the last logs, or the same again if there were none."""
        reading = self.compression.stats(since=self._reading)
        if reading.steps or self._reading is None:
            self._reading = reading
        return {
            "compression_ratio": self._reading.ratio,
            "compression_error": self._reading.relative_error,
        }

    def resume(self, load: Callable[[], None], name: object) -> None:
        """On all ranks, once the trainer has loaded the weights."""
        runtime = self.compression._runtime
        companion.resume(
            self.compression, load, name, lambda: not runtime.foreign(runtime.store.tensors)
        )


def wrap(trainer: object, name: str, replacement: Callable[..., Any]) -> None:
    """Put `replacement(original, ...)` in the place of this one trainer's method.

    Unlike a closure, it can be pickled with the trainer.
    """
    original = vars(trainer).get(name) or functools.partial(_call_method, trainer, name)
    setattr(trainer, name, functools.partial(replacement, original))


def _call_method(trainer: object, name: str, /, *args: object, **kwargs: object) -> Any:
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def refuse(engine: str) -> ValueError:
    return ValueError(
        f"{engine} exchanges gradients by itself, so they cannot be compressed. Train with DDP, or "
        "with FSDP2 on a mesh that has replicas."
    )
