"""The communication hook for DistributedDataParallel. It needs no Horovod.

DDP compares a hook's annotations with its own types, so they must not be postponed here.
"""

from collections.abc import Callable
from typing import Any, Optional

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..compressors import Compressor
from . import groups, tensors
from .distributed import connect


def ddp_hook(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizer: Optional[torch.optim.Optimizer] = None,
) -> tuple[Any, Callable[..., Any]]:
    """The arguments for `model.register_comm_hook`. Call it on all ranks.

    `optimizer` gives the learning rate for corrected feedback and the groups for weight decay,
    and lets momentum or decay in both places be refused.
    """
    if not isinstance(compression, Compressor):
        raise TypeError(f"compression must be a compressor such as OneBit(), not {compression!r}")
    if not isinstance(getattr(model, "module", None), torch.nn.Module):
        raise TypeError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError("ddp_hook needs every bucket; set skip_all_reduce_unused_params=False")
    return _State(compression, model, optimizer), _hook


def _hook(state: "_State", bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return state.reduce(bucket)


class _State:
    """DDP's buckets only deliver gradients. Ours are laid out by name, and outlast its rebuild."""

    def __init__(self, compression: Compressor, model: Any, optimizer: Any) -> None:
        self._runtime = runtime = compression._runtime
        self._optimizer, self._group = optimizer, model.process_group
        group = self._group
        runtime.join(("ddp", dist.get_process_group_ranks(group)), lambda: connect(group))
        named = {
            parameter: name
            for name, parameter in model.module.named_parameters()
            if parameter.requires_grad and name not in model.parameters_to_ignore
        }
        self._sparse = _sparse_weights(model.module) & named.keys()
        if self._sparse and (runtime.options.momentum or runtime.options.weight_decay):
            raise ValueError(
                "under DDP, momentum and weight_decay do not reach sparse gradients; "
                "make the embeddings with sparse=False, or leave both to the optimizer"
            )
        self._specs = {p: tensors.describe(runtime, name, p) for p, name in named.items()}
        coded = [parameter for parameter in reversed(named) if parameter not in self._sparse]
        self._indices = {parameter: index for index, parameter in enumerate(coded)}
        if optimizer is None:
            runtime.require_rate("ddp_hook", "pass it optimizer=")
        else:
            runtime.check_optimizer(groups.traits(optimizer), warn=dist.get_rank() == 0)
            numbers = {p: n for n, g in enumerate(optimizer.param_groups) for p in g["params"]}
            self._groups = [numbers.get(parameter, 0) for parameter in coded]
        self._lender = tensors.Lender(
            runtime, coded, [self._specs[p] for p in coded], connect(group)
        )
        self._pending: list[tuple[torch.futures.Future, torch.Tensor]] = []
        self._finite = True

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if bucket.index() == 0:
            self._begin()
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if buffer.is_sparse:
            buffer = self._reduce_sparse(parameters[0], buffer)
        else:
            pairs = zip(parameters, bucket.gradients())
            self._lender.submit((self._indices[p], _in_layout_of(p, g)) for p, g in pairs)
        future = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
        self._pending.append((future, buffer))
        if bucket.is_last():
            self._finish()
        return future

    def _begin(self) -> None:
        runtime, optimizer, rates = self._runtime, self._optimizer, None
        if optimizer is not None:
            runtime.check_optimizer(groups.traits(optimizer), warn=False)
            rates = groups.rates(runtime, optimizer, self._groups)
        self._pending, self._finite = [], True
        self._lender.engine.begin(runtime.options.current_scale(), rates)

    def _finish(self) -> None:
        runtime, decay = self._runtime, self._runtime.options.weight_decay
        if self._optimizer is None:
            decays = [decay] * len(self._indices) if decay else None
        else:
            decays = groups.decays(runtime, self._optimizer, self._groups)
        self._lender.finish(decays, self._finite)
        for future, buffer in self._pending:
            future.set_result(buffer)
        self._pending = []

    def _reduce_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ranks = dist.get_world_size(self._group)
        mean = gradient.coalesce() / ranks
        size = mean._indices().nbytes + mean._values().nbytes
        self._runtime.ledger.bypass(self._specs[parameter].key, size, ranks)
        dist.all_reduce(mean, group=self._group)
        self._finite = self._finite and bool(mean._values().isfinite().all())
        return mean


def _sparse_weights(module: torch.nn.Module) -> set[torch.Tensor]:
    """The weights whose gradients DDP expects to be sparse."""
    kinds = torch.nn.Embedding, torch.nn.EmbeddingBag
    return {part.weight for part in module.modules() if isinstance(part, kinds) and part.sparse}


def _in_layout_of(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """DDP stores a gradient with its weight's strides, if those are dense, but shows it without."""
    if parameter.is_contiguous():
        return gradient
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return gradient.as_strided(parameter.shape, parameter.stride()) if dense else gradient
