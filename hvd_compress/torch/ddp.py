"""The communication hook for DistributedDataParallel. It needs no Horovod.

DDP compares a hook's annotations with its own types, so they must not be postponed here.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Optional, Union

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..compressors import Compressor, require_compressor
from ..policies import rules
from ..seams import internals
from ..state import TensorSpec, user_names
from ..stats import BYPASSED, TensorStats
from ..transport.torch_distributed import connect
from . import back_ends
from .callbacks import call_after_backward
from .local.ddp import LocalDdp
from .local.steps import LocalSteps
from .loops.loop import Loop, describe
from .loops.optimizers import as_list, require_own
from .loops.unused import Unused, Usage
from .work import TensorWork

_JOINED_REFUSAL = (
    "a rank has joined, which the compressor's weight_decay does not allow with its momentum, or "
    "with divide_by_initial_world_size=False. Leave the decay to the optimizer."
)
_OUT_OF_ORDER = (
    "this model's backward pass has met another model's on another rank. Run the backward passes "
    "of a process group's models in the same order on all ranks."
)

# Making a model is collective, so the ranks that share two models number them in the same order.
# The last is awaited first, as it mostly is on a rank that a nested backward pass leaves no choice.
_NUMBERS = itertools.count()
#: The state of the hook that `hvd-compress run` has given each model, until another replaces it.
_provisional: "weakref.WeakKeyDictionary[torch.nn.Module, Union[_State, LocalDdp]]"
_provisional = weakref.WeakKeyDictionary()


def ddp_hook(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizer: Union[Optimizer, Sequence[Optimizer], None] = None,
) -> tuple[object, Callable[..., torch.futures.Future]]:
    """The arguments for `model.register_comm_hook`. Call it on all ranks, as `attach`."""
    require_compressor(compression)
    if not isinstance(getattr(model, "module", None), torch.nn.Module):
        raise TypeError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
    return _make_state(compression, model, as_list(optimizer)), _hook


def attach_ddp(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizers: list[Optimizer],
    module: Optional[torch.nn.Module] = None,
) -> Union[Loop, LocalSteps]:
    """The weights have their names in `module`, if that is not the model's own."""
    model.register_comm_hook(state := _make_state(compression, model, optimizers, module), _hook)
    if compression._runtime.provisional:
        _provisional[model] = state
        vars(model).get("_comm_hooks", []).clear()  # Or a pickle of the model would name our hook.
    return state.loop


def is_our_hook(hook: object) -> bool:
    return hook is _hook


def replace_provisional(model: torch.nn.Module, state: object, hook: Callable[..., Any]) -> bool:
    """DDP takes only one hook, so a provisional one passes its calls on. Say if there was one."""
    if earlier := _provisional.pop(model, None):
        earlier.give_way(functools.partial(hook, state))
        earlier.loop.compression._runtime.displaced = True
    return earlier is not None


def _hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return (state.successor or state.reduce)(bucket)


def _make_state(
    compression: Compressor,
    model: DistributedDataParallel,
    optimizers: list[Optimizer],
    module: Optional[torch.nn.Module] = None,
) -> Union["_State", LocalDdp]:
    runtime, group = compression._runtime, model.process_group
    parameters, sparse = _reduced_parameters(model)
    require_own(optimizers, list(model.parameters()))
    ranks = functools.partial(connect, group, model.device)
    runtime.join(("ddp", tuple(dist.get_process_group_ranks(group))), ranks)
    named = (model.module if module is None else module).named_parameters()
    aliases = {parameter: name for name, parameter in named}
    names = dict(zip(aliases, user_names(list(aliases.values()))))
    runtime.note_names([*aliases.values(), *names.values()])
    warn, is_local = dist.get_rank() == 0, runtime.options.local_steps
    loop = None if is_local else Loop(compression, optimizers, warn)  # It may refuse an optimizer.
    specs = {p: describe(runtime, names[p], aliases[p], p) for p in parameters}
    if loop is None:
        return LocalDdp(compression, model, specs, optimizers)
    return _State(loop, model, specs, sparse)


@dataclasses.dataclass
class _Pass:
    """What the hook has had and given in one backward pass."""

    #: Whether this rank is out of data under DDP's join(), and so has no backward pass.
    joined: bool
    #: It is missing until the pass ends if starting it would wait for other ranks.
    work: Optional[TensorWork]
    seen: set[int] = dataclasses.field(default_factory=set)
    unsent: list[tuple[list[int], list[torch.Tensor]]] = dataclasses.field(default_factory=list)
    #: Each bucket's future, with the tensor that will hold its mean.
    buckets: list[tuple[torch.futures.Future, torch.Tensor]] = dataclasses.field(
        default_factory=list
    )
    #: The allreduces of the sparse gradients that go around the exchange.
    bypassing: list[Any] = dataclasses.field(default_factory=list)


class _State:
    """DDP's buckets only deliver gradients. Ours are laid out by name, and outlast its rebuild.

    Nothing waits for another rank before the backward pass has ended, since that rank may be
    waiting for this one in a collective of the model's own. But the last hook starts all that is
    left, as in dense DDP, since another rank's pass may end before this one's can.
    """

    def __init__(
        self,
        loop: Loop,
        model: DistributedDataParallel,
        specs: dict[torch.Tensor, TensorSpec],
        sparse: list[bool],
    ) -> None:
        self.loop, self._specs = loop, specs
        self._runtime = runtime = loop.compression._runtime
        self._model, self._group = weakref.ref(model), model.process_group
        self._ranks = functools.partial(connect, self._group, model.device)
        densify = rules.moves_every_weight(runtime.options)
        self._coded = [p for p, around in zip(specs, sparse) if densify or not around][::-1]
        self._indices = {id(parameter): index for index, parameter in enumerate(self._coded)}
        self._device, self._usage = model.device, None
        if model.find_unused_parameters:
            self._usage = Usage(self._coded, model.gradient_as_bucket_view)
        self._pass: Optional[_Pass] = None
        self._number = next(_NUMBERS)
        self.successor: Optional[Callable[[dist.GradBucket], Any]] = None
        if not runtime.provisional:  # That one may yet be replaced, so it waits for its first step.
            self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP registers no hook on a copy of itself, so the copy needs nothing of ours."""
        return dict, ()

    def give_way(self, successor: Callable[[dist.GradBucket], Any]) -> None:
        self.successor = successor

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        identities = list(map(id, parameters))
        # The buckets' own numbers cannot be used: in a static graph's first pass they are all 0.
        if (current := self._pass) is None or identities[0] in current.seen:
            self._pass, exchange = None, self.loop.exchange
            self.loop.note_backward()
            self._runtime.ledger.note_gradient()
            work = self._start() if exchange and not exchange.busy else None
            current = self._pass = _Pass(torch._C._current_graph_task_id() < 0, work)
        current.seen.update(identities)
        if identities[0] in self._indices:
            gradients = [buffer] if buffer.is_sparse else bucket.gradients()
            if not (buffer.is_sparse or all(map(torch.Tensor.is_contiguous, parameters))):
                gradients = list(map(_in_layout_of, parameters, gradients))
            given = [self._indices[identity] for identity in identities], gradients
            current.work.add(*given) if current.work else current.unsent.append(given)
        else:
            buffer = self._reduce_sparse(current, parameters[0], buffer)
        devices: Any = None if buffer.is_cpu else [buffer.device]
        future: torch.futures.Future = torch.futures.Future(devices=devices)
        current.buckets.append((future, buffer))
        if len(current.seen) == len(self._specs):
            self._pass = None
            self._close(current)
        return future

    def _close(self, current: _Pass) -> None:
        joined = current.joined
        unused = self._usage.ask(self._group, self._device, joined) if self._usage else Unused
        if current.work:
            self.loop.close(current.work, int(joined))
        finish = functools.partial(self._finish, current, unused)
        if self._must_finish_now():
            finish()
        else:  # DDP queues the callback in which it waits after this one.
            call_after_backward(self._number, finish)

    def _must_finish_now(self) -> bool:
        """Unless a gradient's arrival has called the hook, DDP waits as soon as that returns.

        So it is on a rank that has joined, which asks for the unused weights only afterwards. The
        other ranks must then keep that order too.
        """
        model, node = self._model(), torch._C._current_autograd_node()
        if self._usage and model is not None and model._join_config.enable:
            return True
        return node is None or not node.name().endswith("AccumulateGrad")

    def _connect(self) -> None:
        kernels = back_ends.choose(self._runtime, {p.device for p in self._coded})
        specs = [self._specs[parameter] for parameter in self._coded]
        self.loop.connect(self._coded, specs, self._ranks(), kernels)

    def _start(self) -> TensorWork:
        if self.loop.exchange is None:
            self._connect()
        frozen = [index for index, p in enumerate(self._coded) if not p.requires_grad]
        return self.loop.start(self.loop.context(frozen))

    def _finish(self, current: _Pass, unused: Callable[[], Unused]) -> None:
        work, joined, options = current.work or self._start(), current.joined, self._runtime.options
        for given in current.unsent:
            work.add(*given)
        for allreduce in current.bypassing:
            allreduce.wait()
        if not self.loop.wait(work, int(joined), unused).has_means:
            raise RuntimeError(_OUT_OF_ORDER)
        flags, model, futures = work.attempt.flags, self._model(), current.buckets
        absent = sum(theirs & 1 for theirs in flags)
        by_active = absent and not getattr(model, "_divide_by_initial_world_size", True)
        if options.weight_decay and absent and (options.momentum or by_active):
            work.attempt.abort()
            raise ValueError(_JOINED_REFUSAL)
        gain = len(flags) / (len(flags) - absent) if by_active else 1
        for _, buffer in futures if by_active else ():
            buffer *= gain
        finite = all(bool(b._values().isfinite().all()) for _, b in futures if b.is_sparse)
        self.loop.deliver(work, finite, applied_next=joined, norm=gain * work.attempt.norm)
        if joined:  # This rank takes it on trust that the others apply the means.
            self.loop.updates.commit(tentative=True)
        for future, buffer in futures:
            future.set_result(buffer)

    def _reduce_sparse(
        self, current: _Pass, parameter: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        ranks = dist.get_world_size(self._group)
        mean = gradient.coalesce() / ranks
        size = mean._indices().nbytes + mean._values().nbytes
        key, sent = self._specs[parameter].key, TensorStats(BYPASSED, size, size)
        self._runtime.count_sparse(key, sent, dist.get_rank(self._group), ranks)
        current.bypassing.append(dist.all_reduce(mean, group=self._group, async_op=True))
        return mean


def _reduced_parameters(model: DistributedDataParallel) -> tuple[list[torch.Tensor], list[bool]]:
    """The weights in DDP's buckets, by its own rule, and whether each one's gradient is sparse."""
    internals.check("ddp", "torch")
    if model._get_ddp_logging_data().get("comm_hook") and model not in _provisional:
        raise rules.UnservedError(
            "this model already has a compressor or another communication hook, and DDP takes "
            "only one; call attach once for each model"
        )
    if getattr(model, "skip_all_reduce_unused_params", False):
        raise rules.UnservedError(
            "ddp_hook needs every bucket; set skip_all_reduce_unused_params=False"
        )
    if getattr(model, "_use_python_reducer", False):
        raise rules.UnservedError(
            "ddp_hook needs DDP's buckets, which its python_reducer does not make; leave "
            "torch._dynamo.config.optimize_ddp at its default"
        )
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
