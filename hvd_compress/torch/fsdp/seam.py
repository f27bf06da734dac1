"""The seam in FSDP2, which is the only place that knows its internals.

FSDP's `set_all_reduce_hook` runs after its dense allreduce between the replicas, so it cannot save
it. `set_custom_all_reduce` must finish each group's mean before it returns, sees no names, and
is new in torch 2.16. So the seam hides the replicas from each parameter group of one model. FSDP
then only averages within a replica, on its own streams, and the result is kept aside from the
loop until the replicas have averaged it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from ...exchange import Runtime
from ...policies.rules import UnservedError
from ...seams import internals
from ..work import local
from .layout import Layout

_NOT_ROOT = (
    "attach needs the root of the sharded model, and the forward pass must start there. Pass it "
    "the outermost module that fully_shard was called on, and call that module, or a method that "
    "register_fsdp_forward_method knows."
)
_CUT_SHORT = (
    "a backward pass was cut short by an error, and FSDP will end no later one, so no gradient "
    "would reach the optimizer. Call the root's reset_iter_state() on all ranks after the error."
)


@dataclasses.dataclass(eq=False)
class Shard:
    """This rank's part of one weight. It outlasts the tensors, which FSDP may replace."""

    _parameter: Any
    _group: Any
    #: Shards with a larger number get their gradients later.
    due: int
    #: The mean within this replica of the gradients that have not been exchanged yet.
    pending: torch.Tensor | None = None
    #: The part of that sum from passes that were held back, if FSDP would keep it in a wider dtype.
    _wide: torch.Tensor | None = None

    @property
    def parameter(self) -> DTensor:
        """The DTensor that the optimizer updates."""
        return self._parameter.sharded_param

    @property
    def registered(self) -> torch.nn.Parameter:
        """What the model lists now, which is the whole weight while that is gathered."""
        place = self._parameter._module_info
        return getattr(place.module, place.param_name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._parameter.sharded_size)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.shape)

    @property
    def dim(self) -> int:
        """The dimension on which the weight is cut."""
        return self._parameter.fsdp_placement.dim

    @property
    def reduce_dtype(self) -> torch.dtype:
        """The dtype that FSDP's own allreduce would send."""
        policy = self._parameter.mp_policy
        # Before torch 2.15, FSDP reduces in the dtype that it computes in.
        computed = None if self._follows_grad_dtype else policy.param_dtype
        return policy.reduce_dtype or computed or self._grad_dtype

    @property
    def _follows_grad_dtype(self) -> bool:
        return hasattr(type(self._parameter), "unsharded_grad_dtype")

    @property
    def _grad_dtype(self) -> torch.dtype:
        chosen = self.parameter.grad_dtype if self._follows_grad_dtype else None
        return chosen or self.parameter.dtype

    @property
    def syncs(self) -> bool:
        """Whether the loop wants this backward pass to reach the other replicas."""
        return bool(self._group.reduce_grads and self._group.all_reduce_grads)

    @property
    def is_summed(self) -> bool:
        """With a divide factor of the user's, FSDP adds the replicas up and does not average."""
        return self._group.gradient_divide_factor is not None

    def zeros(self) -> torch.Tensor:
        """The gradient of a replica that has not used the weight."""
        return torch.zeros_like(self.parameter, dtype=self._grad_dtype)

    @property
    def must_widen(self) -> bool:
        held_back = self.pending is not None and not self.syncs
        return held_back and self.reduce_dtype.itemsize > self._grad_dtype.itemsize

    def widen(self) -> None:
        assert self.pending is not None
        own = local(self.pending)
        self._wide = own.to(self.reduce_dtype) if self._wide is None else self._wide.add_(own)
        own.zero_()

    def narrow(self) -> torch.Tensor | None:
        """Put the whole sum in `pending`, and give the part that was added to it."""
        wide, self._wide = self._wide, None
        if wide is not None and self.pending is not None:
            local(self.pending).add_(wide)
        return wide

    def offer(self, replicas: int) -> torch.Tensor:
        """The pending gradient's values, or zeros, scaled so that their mean is what FSDP gives."""
        if self.pending is None:
            self.pending = self.zeros()
        gradient = local(self.pending)
        return gradient.mul_(replicas) if self.is_summed else gradient

    def deliver(self) -> None:
        """Add the pending gradient to the one that the loop sees."""
        assert self.pending is not None
        if self.parameter.grad is None:
            self.swap()
        else:
            local(self.parameter.grad).add_(local(self.pending))

    def swap(self) -> None:
        """Let the pending gradient and the one that the loop sees change places."""
        parameter = self.parameter
        parameter.grad, self.pending = self.pending, parameter.grad


class Listener(Protocol):
    """What averages the gradients among the replicas."""

    def before_reduction(self, shards: list[Shard]) -> None:
        """FSDP is about to average these within the replica, and add that to their `pending`."""

    def after_reduction(self, shards: list[Shard]) -> None:
        """It has queued that work, in a pass that is to reach the other replicas."""

    def after_backward(self, due: list[Shard]) -> None: ...


class ShardedModel:
    """Making it checks the model and changes nothing."""

    def __init__(self, root: torch.nn.Module) -> None:
        internals.check("fsdp", "torch")
        #: Under manual finalization, the shards that are due once FSDP has been waited for.
        self._finalized: list[Shard] = []
        self._modules: list[Any] = [m for m in root.modules() if hasattr(m, "_get_fsdp_state")]
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in self._modules))
        self._groups = [group for state in self._states for group in state._fsdp_param_groups]
        if self._states[0]._is_root is False:
            raise ValueError(_NOT_ROOT)
        if not self._groups:
            raise ValueError("the model has no sharded weights, so there is nothing to compress")
        for group in self._groups:
            _check_group(group)
        # A module's backward pass ends after those of the modules within it and behind it.
        numbered = enumerate(self._groups)
        self.shards = [Shard(p, group, -n) for n, group in numbered for p in group.fsdp_params]
        parameters = [shard.parameter for shard in self.shards]
        self.layout = Layout([group.mesh_info for group in self._groups], parameters)
        #: That of the compressor which averages the gradients, once one does.
        self.runtime: Runtime | None = None
        self._stream: torch.cuda.Stream | None = None
        self.check_hooks()

    def check_hooks(self) -> None:
        """Refuse the hooks that would be skipped, or get one replica's gradient for a mean."""
        if any(map(_has_custom_all_reduce, self._groups)):
            raise UnservedError(
                "the compressor takes the place of FSDP's allreduce, so the one from "
                "set_custom_all_reduce would never run. Use one of the two."
            )
        if any(group._all_reduce_hook is not None for group in self._groups):
            hook = "set_all_reduce_hook"
        elif any(shard.parameter._post_accumulate_grad_hooks for shard in self.shards):
            hook = "register_post_accumulate_grad_hook"
        else:
            return
        raise UnservedError(
            f"a hook from {hook} would run before the replicas' gradients are averaged. Remove "
            "it, and do its work after backward()."
        )

    def install(self, runtime: Runtime, listener: Listener) -> None:
        """From now on gradients gather in `Shard.pending`."""
        earlier, self.runtime, self._listener = self.runtime, runtime, listener
        if earlier:
            earlier.displaced = True
            return
        by_group: dict[object, list[Shard]] = {group: [] for group in self._groups}
        for shard in self.shards:
            by_group[shard._group].append(shard)
        for group in self._groups:
            group.__class__ = _without_replicas(group.__class__)
            group._hvd_compress = self, by_group[group]

        def after_pass() -> None:
            manual = getattr(
                self._states[0]._state_ctx, "manual_backward_finalization_active", None
            )
            if not manual and (narrow := [shard for shard in self.shards if shard.must_widen]):
                self.join_streams()
                for shard in narrow:
                    shard.widen()
            self._listener.after_backward([] if manual else self._due())

        # Whichever module's backward pass starts first queues the callback that ends it for all.
        for state in self._states:
            state._root_post_backward_final_callback = _in_turn(
                state._root_post_backward_final_callback, after_pass
            )
        if hasattr(self._states[0], "finalize_backward"):
            self._follow_finalization(self._states[0])

    def _follow_finalization(self, root: Any) -> None:
        """Under manual finalization, some gradients are reduced only when the loop asks for it."""
        finalize, wait = root.finalize_backward, root.wait_for_gradient_reduction

        def finalize_backward(*, wait_for_gradient_reduction: bool = True) -> None:
            finalize(wait_for_gradient_reduction=False)
            self._finalized = self._due()  # The loop may set its switches again before it waits.
            if wait_for_gradient_reduction:
                wait_and_average()

        def wait_and_average(*args: object, **kwargs: object) -> None:
            wait(*args, **kwargs)
            due, self._finalized = self._finalized, []
            self._listener.after_backward(due)

        root.finalize_backward = finalize_backward
        root.wait_for_gradient_reduction = wait_and_average

    def _due(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.syncs]

    @contextlib.contextmanager
    def behind_reduction(self, shard: Shard) -> Iterator[None]:
        """Queue work behind this shard's reduction, and let the backward pass go on."""
        if self.layout.device.type != "cuda":
            yield
            return
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        if (reduced := shard._group._post_reduce_event) is not None:
            stream.wait_event(reduced)
        with torch.cuda.stream(stream):
            yield

    def join_own_stream(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def join_streams(self) -> None:
        """Make the current stream wait for FSDP's. FSDP does so only in a last backward pass."""
        for group in self._groups:
            group._wait_for_post_backward()
        for group in self._groups:  # This forgets the events above, and awaits copies to the host.
            group.finalize_backward()

    def reshard(self) -> None:
        """Drop the weights that are gathered, which a forward pass would use as they are."""
        for module in self._modules:
            module.reshard()

    def _check_last_pass(self) -> None:
        within_backward = torch._C._current_graph_task_id() >= 0  # Activations may be recomputed.
        if self._states[0]._state_ctx.post_backward_final_callback_queued and not within_backward:
            raise RuntimeError(_CUT_SHORT)

    def _check_pass(self) -> None:
        if not self._states[0]._is_root:
            raise ValueError(_NOT_ROOT)


def installed_in(root: Any) -> ShardedModel | None:
    states = (m._get_fsdp_state() for m in root.modules() if hasattr(m, "_get_fsdp_state"))
    group = next((group for state in states for group in state._fsdp_param_groups), None)
    return getattr(group, "_hvd_compress", [None])[0]


def exchange_pending(root: Any) -> None:
    """Average what earlier backward passes have left in a model that the last one did not use."""
    model = installed_in(root)
    assert model is not None
    due = model._due()
    if any(shard.pending is not None for shard in due):
        model._listener.after_backward(due)


@functools.cache
def _without_replicas(base: type) -> type:
    class ReplicaParamGroup(base):
        _all_reduce_process_group = None

        @torch.compiler.disable
        def pre_forward(self, *args: object, **kwargs: object) -> Any:
            self._hvd_compress[0]._check_last_pass()
            return super().pre_forward(*args, **kwargs)

        @torch.compiler.disable
        def post_backward(self, *unused: object) -> None:
            model, shards = self._hvd_compress
            model._check_pass()
            model._listener.before_reduction(shards)
            for shard in shards:
                shard.swap()
            try:
                super().post_backward(*unused)
            finally:
                for shard in shards:
                    shard.swap()
            # FSDP's own streams are followed only on CUDA, and its copies to the host not at all.
            kind = model.layout.device.type
            followed = kind in ("cpu", "cuda")
            if ready := [
                s for s in shards if followed and s.syncs and s.parameter.device.type == kind
            ]:
                model._listener.after_reduction(ready)

        def _reset_iter_state(self) -> None:
            super()._reset_iter_state()
            model, shards = self._hvd_compress
            model._finalized = []
            for shard in shards:
                shard.pending = shard._wide = None

    return ReplicaParamGroup


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    @torch.compiler.disable
    def both() -> None:
        first()
        second()

    return both


def _has_custom_all_reduce(group: Any) -> bool:
    reducer = getattr(group, "_all_reduce_comm", None)
    return reducer is not None and not type(reducer).__module__.startswith("torch.distributed.fsdp")


def _check_group(group: Any) -> None:
    if hasattr(group, "_hvd_compress"):
        raise UnservedError("this model already has a compressor; call attach once for each model")
    if group._partial_reduce_output is not None:
        raise ValueError("the model is accumulating gradients; call attach between steps")
