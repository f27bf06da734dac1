"""A run with local steps: every host in this process, with the real meetings between them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import hvd_compress
from benchmarks.inprocess import World
from hvd_compress.state import TensorSpec
from hvd_compress.torch.local.hosts import Hosts, Summer
from hvd_compress.torch.local.replica import Replica
from hvd_compress.torch.local.shared import SharedWeights
from hvd_compress.transport.ballots import NamedBallots
from hvd_compress.transport.group import Group

from .tasks import Task


class _Host(Replica):
    def __init__(self, model: nn.Module, group: Group, config: dict[str, Any]) -> None:
        self.model, self.group = model, group
        self._names, self._weights = zip(*model.named_parameters())
        self.compression = hvd_compress.from_config(config)
        self.shared = SharedWeights(self.compression._runtime, self)

    def weights(self) -> Sequence[torch.Tensor]:
        return self._weights

    def describe(self, index: int) -> TensorSpec:
        return TensorSpec(self._names[index], tuple(self._weights[index].shape))

    def find_hosts(self) -> Hosts:
        """A host is one rank, and no meeting here is of the weights themselves."""
        alone = Summer(0, 1, torch.device("cpu"), id)
        return Hosts(alone, alone, NamedBallots(self.group, __name__))


def train(
    task: Task,
    model: nn.Module,
    make_optimizers: Callable[[nn.Module], list[Optimizer]],
    config: dict[str, Any],
    count: int,
    seed: int,
) -> float:
    """Train `model` as the first of `count` hosts, and say how many times fewer bytes it took."""
    world, steps = World(count), task.steps[count]
    models = [model, *(copy.deepcopy(model) for _ in range(count - 1))]
    hosts = [_Host(own, group, config) for own, group in zip(models, world.groups)]
    optimizers, warm = list(map(make_optimizers, models)), config.get("warmup_steps", 0)
    rate, ledger = optimizers[0][0].param_groups[0]["lr"], hosts[0].compression._runtime.ledger
    for step in range(steps):
        world.each(lambda rank: hosts[rank].shared.follow())
        ledger.count_local_step(hosts[0].shared.account)
        for rank, own in enumerate(models):
            own.zero_grad()
            task.loss(own, *task.batch(seed, step, rank, count)).backward()
            if task.clip:
                nn.utils.clip_grad_norm_(own.parameters(), task.clip)
            for optimizer in optimizers[rank]:
                optimizer.param_groups[0]["lr"] = rate * task.schedule((step + 0.5) / steps)
                optimizer.step()
        if step < warm or (step + 1 - warm) % config["local_steps"] == 0 or step + 1 == steps:
            world.each(lambda rank: hosts[rank].shared.step(1, checked=True))
    return hosts[0].compression.stats().ratio
