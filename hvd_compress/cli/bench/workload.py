"""A torch model with a batch and a loss: one of ours, or the user's own."""

from __future__ import annotations

import dataclasses
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..errors import CommandError
from .torch_models import MODELS

_CONTRACT = "must give (model, batch) or (model, batch, loss_of_output)"


def _plain_loss(output: Any) -> torch.Tensor:
    """The model's own loss if it gives one, as Hugging Face's do. Any other will do for timing."""
    if isinstance(output, Mapping):
        output = output["loss"] if "loss" in output else list(output.values())
    if isinstance(output, (tuple, list)):
        output = output[0]
    return output.logsumexp(-1).mean()


@dataclasses.dataclass
class Workload:
    device: torch.device
    model: torch.nn.Module
    #: A tensor, a sequence of the model's arguments, or a mapping of them.
    batch: Any
    loss_of: Callable[[Any], torch.Tensor] = _plain_loss

    def __post_init__(self) -> None:
        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        self.model.to(self.device)
        named = self.batch if isinstance(self.batch, Mapping) else {}
        listed = self.batch if isinstance(self.batch, (tuple, list)) else [self.batch]
        self._args = [] if named else list(map(moved, listed))
        self._kwargs = {name: moved(value) for name, value in named.items()}

    def loss(self, model: torch.nn.Module) -> torch.Tensor:
        return self.loss_of(model(*self._args, **self._kwargs))


def find(name: str) -> Callable[[], Any]:
    """The function behind a model's name. A module is looked for in the current folder too."""
    if name in MODELS:
        return MODELS[name]
    module, _, function = name.strip().rpartition(":")
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = pkgutil.resolve_name(f"{module}:{function.removesuffix('()')}")
    except (ImportError, AttributeError, ValueError) as error:
        raise CommandError(f"--models {name}: {error}") from error
    if not callable(found):
        raise CommandError(f"--models {name} is not a function; it {_CONTRACT}")
    return found


def make(name: str, device: torch.device) -> Workload:
    parts = find(name)()
    if not (isinstance(parts, tuple) and len(parts) in (2, 3) and hasattr(parts[0], "parameters")):
        raise CommandError(f"{name} {_CONTRACT}, not {type(parts).__name__}")
    return Workload(device, *parts)
