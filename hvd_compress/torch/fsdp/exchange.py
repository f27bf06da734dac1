"""`GradientExchange` for shards, which the engine takes as tensors of their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...exchange import Runtime, Step
from ...kernels.torch import TorchKernels
from ...state import TensorSpec
from ...transport.group import Group
from ..loops import optimizers
from ..loops.loop import Watch, is_blank
from ..work import GradientExchange
from .seam import Shard, local


class ShardExchange(GradientExchange):
    def __init__(
        self,
        runtime: Runtime,
        shards: Sequence[Shard],
        specs: Sequence[TensorSpec],
        group: Group,
        optimizer: torch.optim.Optimizer | None,
        kernels: TorchKernels | None,
    ) -> None:
        self.shards, self._weights = shards, list(map(_weight_of, shards))
        super().__init__(runtime, self._weights, specs, group, optimizer, kernels=kernels)
        self.watch = _ShardWatch(self._weights, shards, optimizer is not None)

    def prepare(self) -> None:
        """Do all that may fail on this rank alone before the step's first message."""
        if self._optimizer is not None:
            parameters = [shard.parameter for shard in self.shards]
            self._numbers = optimizers.group_numbers(self._optimizer, parameters)
        self.engine.prepare(self._settings()[0])

    def _trained(self, index: int) -> torch.Tensor:
        return self.shards[index].parameter

    def begin(self, speculative: bool = False) -> Step:
        step = super().begin(speculative)
        self._weights[:] = map(_weight_of, self.shards)  # Loading a model may have moved them.
        return step


class _ShardWatch(Watch):
    """It samples this rank's values, but the loop's gradients and writes are those of DTensors."""

    def __init__(
        self, weights: Sequence[torch.Tensor], shards: Sequence[Shard], has_optimizer: bool
    ) -> None:
        super().__init__(weights, has_optimizer, linear=False)
        self._shards = shards
        self._written: list[int] = []

    def start(self, step: Step, means: Sequence[torch.Tensor | None] | None) -> None:
        self._written = self._writes()
        super().start(step, means)

    def accumulates(self) -> bool:
        return self._step is not None

    def holds_means(self) -> bool:
        gradients = (shard.parameter.grad for shard in self._shards)
        return self._step is not None and not all(
            is_blank(local(g)) for g in gradients if g is not None
        )

    def weights_moved(self) -> bool:
        if not self._has_optimizer and self._written != self._writes():
            self._expects_updates = True
            return True
        return super().weights_moved()

    def _writes(self) -> list[int]:
        return [shard.parameter._version for shard in self._shards]

    def _add_hooks(self) -> None:
        """None are needed, since a backward pass leaves the means alone until its exchange."""


def _weight_of(shard: Shard) -> torch.Tensor:
    return local(shard.parameter).requires_grad_(shard.parameter.requires_grad)
