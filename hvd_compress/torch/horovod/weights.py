"""The weights of Horovod's optimizer, which may gain more, or have them thawed, at any time."""

from __future__ import annotations

import torch
from horovod.torch.optimizer import _DistributedOptimizer

from ...exchange import Runtime
from ...state import TensorSpec, user_names
from ..loops.loop import describe


class Weights:
    def __init__(self, optimizer: _DistributedOptimizer, runtime: Runtime) -> None:
        self._optimizer, self._runtime = optimizer, runtime
        aliases = list(optimizer._parameter_names.values())
        self._names = dict(zip(aliases, user_names(aliases)))
        runtime.note_names([*aliases, *self._names.values()])
        self._aliases: dict[torch.Tensor, str] = {}
        #: The weights that have been trainable, and those that have not.
        self.trained: list[torch.Tensor] = []
        self._untrained: list[torch.Tensor] = []
        self._group_sizes: list[int] = []

    def enlist(self) -> list[torch.Tensor]:
        """Take on the weights that are new to the optimizer or newly trainable, and give them."""
        given = self._optimizer._parameter_names
        for number, group in enumerate(self._optimizer.param_groups):
            for place, p in enumerate(group["params"]):
                if p not in self._aliases:
                    self._aliases[p] = given.get(p, f"allreduce.noname.{number}.{place}")
                    self._untrained.append(p)
        self._group_sizes = self._sizes()
        woken = [p for p in self._untrained if p.requires_grad]
        self._runtime.declare(list(map(self.describe, woken)))
        self._untrained = [p for p in self._untrained if not p.requires_grad]
        self.trained += woken
        return woken

    def have_changed(self) -> bool:
        """Whether `enlist` may find any."""
        thawed = [parameter for parameter in self._untrained if parameter.requires_grad]
        return bool(thawed) or self._group_sizes != self._sizes()

    def specs(self) -> dict[torch.Tensor, TensorSpec]:
        return {parameter: self.describe(parameter) for parameter in self.trained}

    def gradients(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.trained]

    def frozen(self) -> set[int]:
        """The ids of those that have been trainable, and are not now."""
        return {id(parameter) for parameter in self.trained if not parameter.requires_grad}

    def describe(self, parameter: torch.Tensor) -> TensorSpec:
        alias = self._aliases[parameter]
        return describe(self._runtime, self._names.get(alias, alias), alias, parameter)

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]
