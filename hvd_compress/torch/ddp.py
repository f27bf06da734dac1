"""The communication hook for DistributedDataParallel. It needs no Horovod.

DDP compares a hook's annotations with its own types, so they must not be postponed here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Optional

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..compressors import Compressor
from ..policies import rules
from ..seams import internals
from ..state import user_names
from ..transport.torch_distributed import connect
from .loops import optimizers
from .work import GradientExchange, describe


def ddp_hook(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizer: Optional[torch.optim.Optimizer] = None,
) -> tuple[object, Callable[..., torch.futures.Future]]:
    """The arguments for `model.register_comm_hook`. Call it on all ranks.

    `optimizer` gives the learning rate for corrected feedback and the groups for weight decay,
    and lets momentum or decay in both places be refused.
    """
    if not isinstance(compression, Compressor):
        raise TypeError(f"compression must be a compressor such as OneBit(), not {compression!r}")
    if not isinstance(getattr(model, "module", None), torch.nn.Module):
        raise TypeError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
    internals.check("ddp", "torch")
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise ValueError("ddp_hook needs every bucket; set skip_all_reduce_unused_params=False")
    if getattr(model, "_use_python_reducer", False):
        raise ValueError(
            "ddp_hook needs DDP's buckets, which its python_reducer does not make; leave "
            "torch._dynamo.config.optimize_ddp at its default"
        )
    return _State(compression, model, optimizer), _hook


def attach_ddp(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizer: Optional[torch.optim.Optimizer],
) -> Callable[[torch.optim.Optimizer], None]:
    internals.check("ddp", "torch")
    if model._get_ddp_logging_data().get("comm_hook"):
        raise ValueError(
            "this model already has a compressor or another communication hook, and DDP takes "
            "only one; call attach once for each model"
        )
    if optimizer is None:
        rules.require_rate(compression._runtime.options, "attach", "pass it optimizer=")
    state, hook = ddp_hook(compression, model, optimizer)
    model.register_comm_hook(state, hook)
    assert isinstance(state, _State)
    return state.follow


def _hook(state: "_State", bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return state.reduce(bucket)


class _State:
    """DDP's buckets only deliver gradients. Ours are laid out by name, and outlast its rebuild."""

    def __init__(
        self,
        compression: Compressor,
        model: DistributedDataParallel,
        optimizer: Optional[torch.optim.Optimizer],
    ) -> None:
        self._runtime = runtime = compression._runtime
        self._group = group = model.process_group
        reconnect = functools.partial(connect, group, model.device)
        runtime.join(("ddp", tuple(dist.get_process_group_ranks(group))), reconnect)
        parameters, sparse = _reduced_parameters(model)
        if any(sparse):
            fix = "make the embeddings with sparse=False, or "
            rules.refuse_bypass(runtime.options, "sparse gradients under DDP", fix)
        if optimizer is None:
            rules.require_rate(runtime.options, "ddp_hook", "pass it optimizer=")
        else:
            optimizers.check(runtime, optimizer, warn=dist.get_rank() == 0)
        aliases = {parameter: name for name, parameter in model.module.named_parameters()}
        names = dict(zip(aliases, user_names(list(aliases.values()))))
        runtime.note_names([*aliases.values(), *names.values()])
        self._specs = {p: describe(runtime, names[p], aliases[p], p) for p in parameters}
        coded = [p for p, is_sparse in zip(parameters, sparse) if not is_sparse][::-1]
        self._indices = {id(parameter): index for index, parameter in enumerate(coded)}
        specs = [self._specs[parameter] for parameter in coded]
        self._exchange_for = lambda used: GradientExchange(runtime, coded, specs, reconnect(), used)
        self._pass: Optional[_Pass] = None
        self.follow(optimizer)

    def follow(self, optimizer: Optional[torch.optim.Optimizer]) -> None:
        self._exchange = self._exchange_for(optimizer)
        optimizers.after_each_step(optimizer, self._exchange.applied_by)

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP registers no hook on a copy of itself, so the copy needs nothing of ours."""
        return dict, ()

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        # The buckets' own numbers cannot be used: in a static graph's first pass they are all 0.
        if self._pass is None or id(parameters[0]) in self._pass.seen:
            self._pass = self._begin()
        current = self._pass
        identities = list(map(id, parameters))
        current.seen.update(identities)
        if buffer.is_sparse:
            buffer = self._reduce_sparse(parameters[0], buffer)
            current.finite = current.finite and bool(buffer._values().isfinite().all())
        else:
            gradients = bucket.gradients()
            if not all(map(torch.Tensor.is_contiguous, parameters)):
                gradients = list(map(_in_layout_of, parameters, gradients))
            indices = [self._indices[identity] for identity in identities]
            current.submitted.append((indices, gradients))
            self._exchange.submit(indices, gradients)
        future = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
        current.futures.append((future, buffer))
        if len(current.seen) == len(self._specs):
            self._pass = None
            self._finish(current)
        return future

    def _begin(self) -> "_Pass":
        self._exchange.begin()
        frozen = [i for i, p in enumerate(self._exchange.parameters) if not p.requires_grad]
        self._exchange.freeze(frozen)
        return _Pass(frozen)

    def _finish(self, current: "_Pass") -> None:
        # Under DDP's join(), a rank that is out of data calls the hook outside any backward pass.
        joined, options = torch._C._current_graph_task_id() < 0, self._runtime.options
        facts: dict[str, object] = {}
        if options.weight_decay:  # Each rank adds the decay of its own weights.
            facts["the weights that are frozen"] = current.frozen
        if options.weight_decay and options.momentum:
            facts["whether they have joined, which weight_decay with momentum rules out"] = joined
        while not self._exchange.finish(lambda: current.finite, facts, joined).has_means:
            self._begin()
            for indices, gradients in current.submitted:
                self._exchange.submit(indices, gradients)
        if joined:
            self._exchange.watch.applied(here=False)
        for future, buffer in current.futures:
            future.set_result(buffer)

    def _reduce_sparse(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ranks = dist.get_world_size(self._group)
        mean = gradient.coalesce() / ranks
        size = mean._indices().nbytes + mean._values().nbytes
        self._runtime.ledger.bypass(self._specs[parameter].key, size, ranks)
        dist.all_reduce(mean, group=self._group)
        return mean


@dataclasses.dataclass
class _Pass:
    """What the hook has been given in one backward pass."""

    frozen: list[int]
    seen: set[int] = dataclasses.field(default_factory=set)
    submitted: list[tuple[list[int], list[torch.Tensor]]] = dataclasses.field(default_factory=list)
    futures: list[tuple[torch.futures.Future, torch.Tensor]] = dataclasses.field(
        default_factory=list
    )
    finite: bool = True


def _reduced_parameters(model: DistributedDataParallel) -> tuple[list[torch.Tensor], list[bool]]:
    """The weights in DDP's buckets, by its own rule, and whether each one's gradient is sparse."""
    parameters, sparse = model._build_params_for_reducer()
    if len(parameters) != model._get_ddp_logging_data()["num_parameter_tensors"]:
        raise ValueError(
            "requires_grad has changed since DistributedDataParallel was made; call ddp_hook "
            "before you freeze or thaw weights"
        )
    return parameters, sparse


def _in_layout_of(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """DDP stores a gradient with its weight's strides, if those are dense, but shows it without."""
    if parameter.is_contiguous():
        return gradient
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return gradient.as_strided(parameter.shape, parameter.stride()) if dense else gradient
