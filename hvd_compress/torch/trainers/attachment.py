"""What a compressor needs from any trainer, and what it gives back."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...checkpoint import companion
from ...compressors import Compressor
from ...policies import rules
from ...stats import ALONE, Stats
from ..local.steps import LocalSteps
from ..loops.loop import Loop
from ..loops.optimizers import trains_any
from ..models import attach_model, is_trained, unwrapped
from . import runs
from .rendezvous import Rendezvous

_MARK = "_hvd_compress"
_APART = (
    "Not all ranks have come to save, so the hosts have not met, and these are this host's own "
    "weights. Call compression.meet() on all ranks first."
)


class Attachment:
    """Making it claims the trainer, which may have only one."""

    def __init__(self, compression: Compressor, trainer: object) -> None:
        if earlier := attached_to(trainer):
            if not earlier.compression._runtime.provisional:
                raise ValueError(
                    f"this {type(trainer).__name__} already has a compressor; call attach once"
                )
            earlier.compression._runtime.displaced = True
        vars(trainer)[_MARK] = self
        self.compression: Compressor = compression
        self._reset()

    def _reset(self) -> None:
        self._served: weakref.WeakKeyDictionary[torch.nn.Module, Loop | LocalSteps]
        self._served = weakref.WeakKeyDictionary()
        self._reading: Stats | None = None
        self._frozen: list[weakref.ref[torch.nn.Module]] = []
        self._has_served = False
        self._rendezvous: Rendezvous | None = None

    @property
    def distributed(self) -> bool:
        """Whether this process has met other ranks, and so has state to save."""
        return self._has_served and not self.compression._runtime.displaced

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
            for loop in self._served.values():
                loop.restart()

    def serve(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        """On all ranks, before each run. Of the optimizers it takes those of this model."""
        model = unwrapped(model)
        if self.compression._runtime.displaced:
            return
        if not is_trained(model):  # A teacher may be sharded too, and in a way that we refuse.
            self._frozen.append(weakref.ref(model))
            return
        own = [optimizer for optimizer in optimizers if trains_any(optimizer, model.parameters())]
        if model not in self._served:
            self.compression._runtime.gets_optimizers = True
            if (loop := attach_model(self.compression, model, own)) is None:
                return
            self._served[model] = loop
        if isinstance(served := self._served[model], Loop):
            for optimizer in own:
                served.optimizers.add(optimizer, warn=False)
        else:
            self._rendezvous = self._rendezvous or Rendezvous()
        self._has_served = True

    def serve_thawed(self, optimizers: Sequence[Any]) -> None:
        """Before a backward pass: serve the models that were frozen when they were offered."""
        frozen, self._frozen = dict.fromkeys(model() for model in self._frozen), []
        for model in frozen:
            if model is not None:
                self.serve(model, optimizers)

    def meet_first(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """For a trainer's method that all ranks call, and that needs one model."""
        self.compression.meet()
        return original(*args, **kwargs)

    def meet_if_all_come(self) -> None:
        """Before a save that a program may make on one rank alone, unless its model is sharded."""
        runtime = self.compression._runtime
        if runtime.store.sharding:
            self.compression.meet()
        elif runtime.ledger.unmet_steps and self._rendezvous:
            if self._rendezvous.is_complete(runtime.ledger.steps):
                self.compression.meet()
            elif torch.distributed.get_rank() == 0:
                warnings.warn(_APART, stacklevel=2)

    def models(self) -> list[torch.nn.Module]:
        return [] if self.compression._runtime.displaced else list(self._served)

    def logs(self) -> dict[str, float]:
        """The figures of the steps since the last logs, or the same again if nothing was sent."""
        if self.compression._runtime.displaced:
            return {}
        reading = self.compression.stats(since=self._reading)
        if reading.meetings if self.compression._runtime.options.local_steps else reading.steps:
            self._reading = reading
        shown = self._reading or reading
        return {"compression_ratio": shown.ratio, "compression_error": shown.relative_error}

    def resume(self, load: Callable[[], None], name: object) -> None:
        """On all ranks, once the trainer has loaded the weights."""
        runtime = self.compression._runtime
        companion.resume(
            self.compression, load, name, lambda: not runtime.foreign(runtime.store.tensors)
        )


def attached_to(trainer: object) -> Attachment | None:
    return vars(trainer).get(_MARK)


def wrap(trainer: object, name: str, replacement: Callable[..., Any]) -> None:
    """Put `replacement(original, ...)` in the place of this one trainer's method.

    Unlike a closure, it can be pickled with the trainer.
    """
    original = vars(trainer).get(name) or functools.partial(_call_method, trainer, name)
    setattr(trainer, name, functools.partial(replacement, original))


def _call_method(trainer: object, name: str, /, *args: object, **kwargs: object) -> Any:
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def too_late(trainer: str, fix: str) -> ValueError:
    return ValueError(f"this {trainer} has already distributed its model. Call attach {fix}.")


def refuse(engine: str) -> ValueError:
    return rules.UnservedError(
        f"{engine} exchanges gradients by itself, so they cannot be compressed. Train with DDP, or "
        "with FSDP2 on a mesh that has replicas."
    )
