"""One training run: dense, under PyTorch's PowerSGD hook, or on ranks of the real core."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.optim import Optimizer

import hvd_compress
from benchmarks.inprocess import Cluster
from hvd_compress.state import TensorSpec
from hvd_compress.torch.loops import gains, norms
from hvd_compress.torch.loops.samples import Sample

from . import local
from .tasks import Task

#: Leaves the step's reduced gradients in the model.
Backward = Callable[[int], None]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`config` is for `from_config`. With `momentum` in it, the optimizer has none."""

    config: dict[str, Any] | None = None
    nesterov: bool = False
    hook_rank: int = 0
    #: It multiplies the number of steps, and stretches the schedule to them.
    length: float = 1
    seeds: int = 3

    @property
    def baseline(self) -> str:
        """The dense recipe with the same update rule."""
        return "dense, Nesterov" if self.nesterov or "momentum" in (self.config or {}) else "dense"

    def optimizers(self, task: Task, model: nn.Module, rate: float) -> list[Optimizer]:
        momentum = 0.0 if "momentum" in (self.config or {}) else 0.9
        if task.optimizer == "sgd":
            return [torch.optim.SGD(model.parameters(), rate, momentum, nesterov=self.nesterov)]
        weights = dict(model.named_parameters())
        inner = [n for n, w in weights.items() if re.search("layers|blocks", n) and w.ndim == 2]
        matrices = [weights.pop(name) for name in inner if task.optimizer == "muon"]
        adamw = torch.optim.AdamW(weights.values(), rate, (momentum, 0.999), fused=True)
        if not matrices:
            return [adamw]
        return [adamw, torch.optim.Muon(matrices, rate, adjust_lr_fn="match_rms_adamw")]


def train(
    task: Task, recipe: Recipe, ranks: int, seed: int, rate: float
) -> tuple[nn.Module, float]:
    """The trained model, and how many times fewer bytes it took."""
    torch.manual_seed(seed)
    model = task.model()
    if recipe.config and recipe.config.get("local_steps"):
        config = {**recipe.config, "seed": seed}
        make = functools.partial(recipe.optimizers, task, rate=rate)
        return model, local.train(task, model, make, config, ranks, seed)
    optimizers = recipe.optimizers(task, model, rate)
    if recipe.config:
        backward, ratio = _engine(task, model, optimizers, recipe, ranks, seed)
    elif recipe.hook_rank:
        backward, ratio = _hook(task, model, recipe.hook_rank, ranks, seed)
    else:
        backward, ratio = _whole_batch(task, model, ranks, seed), lambda: 1.0
    fit(task, optimizers, backward, round(recipe.length * task.steps[ranks]), rate)
    return model, ratio()


def fit(task: Task, optimizers: list[Any], backward: Backward, steps: int, rate: float) -> None:
    groups = [optimizer.param_groups[0] for optimizer in optimizers]
    for step in range(steps):
        for optimizer, group in zip(optimizers, groups):
            group["lr"] = rate * task.schedule((step + 0.5) / steps)
            optimizer.zero_grad()
        backward(step)
        if task.clip:
            nn.utils.clip_grad_norm_([w for group in groups for w in group["params"]], task.clip)
        for optimizer in optimizers:
            optimizer.step()


def _whole_batch(task: Task, model: nn.Module, ranks: int, seed: int) -> Backward:
    def backward(step: int) -> None:
        parts = zip(*(task.batch(seed, step, rank, ranks) for rank in range(ranks)))
        task.loss(model, *map(torch.cat, parts)).backward()

    return backward


def _hook(
    task: Task, model: nn.Module, rank: int, ranks: int, seed: int
) -> tuple[Backward, Callable[[], float]]:
    """PowerSGD with feedback is linear, so one rank with the whole batch does what N ranks do."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1 << 10)
    state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, random_seed=seed)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return _whole_batch(task, wrapped, ranks, seed), lambda: state.compression_stats()[0]


def _engine(
    task: Task, model: nn.Module, optimizers: list[Optimizer], recipe: Recipe, ranks: int, seed: int
) -> tuple[Backward, Callable[[], float]]:
    names, parameters = zip(*reversed(list(model.named_parameters())))
    specs = [TensorSpec(name, tuple(p.shape)) for name, p in zip(names, parameters)]
    config = {**recipe.config, "seed": seed, "min_bytes": task.min_bytes}
    compressors = [hvd_compress.from_config(config) for _ in range(ranks)]
    cluster = Cluster(compressors, specs)

    def backward(step: int) -> None:
        losses = (task.loss(model, *task.batch(seed, step, rank, ranks)) for rank in range(ranks))
        gradients = [[g.contiguous() for g in torch.autograd.grad(x, parameters)] for x in losses]
        cluster.step([[g.numpy().ravel() for g in own] for own in gradients])
        for parameter, mean in zip(parameters, gradients[0]):
            parameter.grad = mean
        # As in a real loop, clipping sees the norm without a rotated codec's noise.
        noise[:] = [norms.Noise(parameters, exchange.norm_inflation(), 0, Sample(()), lambda: True)]

    exchange, noise = cluster.exchanges[0], []
    norms.install()

    indices = {id(parameter): index for index, parameter in enumerate(parameters)}

    def correct(optimizer: Optimizer, *arguments: object) -> None:
        (group,), (adapts,) = optimizer.param_groups, gains.adaptive_groups(optimizer)
        gain = exchange.step_gain([indices[id(weight)] for weight in group["params"] if adapts])
        gains.apply(optimizer, [gain], contextlib.nullcontext)

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(correct)
        optimizer.register_step_post_hook(lambda optimizer, *_: gains.undo(optimizer))

    def ratio() -> float:
        stats = cluster.compressors[0].stats()
        coded = [t for t in stats.tensors.values() if not t.method.startswith("exact")]
        if task.min_bytes == "auto" or not coded:
            return stats.ratio
        return sum(t.dense_bytes for t in coded) / sum(t.wire_bytes for t in coded)

    return backward, ratio
