"""`average`: the compressed mean of named tensors, for methods of your own."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..compressors import Compressor, require_compressor
from ..exchange import Exchange, ExchangePool, Runtime, StepContext
from ..kernels.torch import refuse_capture
from ..policies import rules
from ..state import TensorSpec, check_dtype
from ..transport import signals, torch_distributed
from ..transport.agreement import require_equal, together
from ..transport.group import Group, is_running
from . import back_ends
from .work import TensorWork, dtype_name


class Handle:
    """The means are in flight. Leave the tensors alone until `wait` has returned."""

    def __init__(self, work: TensorWork | None) -> None:
        self._work = work

    def wait(self) -> None:
        """Put the means in the tensors' place. All ranks must wait in the same order."""
        work, self._work = self._work, None
        if work is not None:
            with signals.deferred():
                try:
                    work.wait()
                finally:  # The others count a sound mean even if a tensor here cannot take it.
                    work.attempt.commit()


def average(
    compression: Compressor,
    tensors: Mapping[str, torch.Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Handle | None:
    """Replace each tensor with its compressed mean over the ranks. Call it on all of them.

    What the codec leaves unsent is kept by name, and goes into that name's later means. `group` is
    a process group or one of Horovod's process sets. Without it, all ranks of `torch.distributed`
    take part if that is initialised, and otherwise all of Horovod's.
    """
    require_compressor(compression)
    refuse_capture()
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
    runtime, names = compression._runtime, sorted(tensors, key=str)
    rules.require_rate(runtime.options, "average", "use ef=True")
    if runtime.options.weight_decay:
        raise ValueError("average has no weights to decay; leave weight_decay out")
    rules.refuse_local_steps(runtime.options, "average", "call it less often")
    devices = {tensor.device for tensor in tensors.values() if torch.is_tensor(tensor)}
    name, connect = _transport(group, next(iter(devices), None))
    runtime.join(("average", name), connect)
    if not isinstance(runtime.front_end, _Averages):
        runtime.front_end = _Averages(runtime)
    with signals.deferred():
        ranks, ordered = connect(), {name: tensors[name] for name in names}
        handle = (
            runtime.front_end.start(ordered, devices, ranks, async_op) if ranks else Handle(None)
        )
        if async_op:
            return handle
        handle.wait()
        return None


class _Averages:
    """What the calls with one compressor share."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._pool = runtime, ExchangePool()
        runtime.store.literal = True
        self._latest: dict[str, Handle] = {}

    def start(
        self,
        tensors: Mapping[str, torch.Tensor],
        devices: set[torch.device],
        group: Group,
        detached: bool,
    ) -> Handle:
        for earlier in dict.fromkeys(filter(None, map(self._latest.get, tensors))):
            earlier.wait()  # A name has one residual.
        facts = {
            f"the tensor {name!r}": (t.dtype, tuple(t.shape)) if torch.is_tensor(t) else type(t)
            for name, t in tensors.items()
        }
        label = group.size, *facts.items(), *devices
        if (exchange := self._pool.find(label, group)) is None:
            texts = {name: str(fact) for name, fact in facts.items()}
            require_equal(group, texts, "Give average the same names and shapes on every rank.")
            with together(group):
                self._runtime.declare(specs := list(map(self._describe, tensors.items())))
                kernels = back_ends.choose(self._runtime, devices)
            exchange = Exchange(self._runtime, specs, group, kernels)
            self._pool.add(label, exchange)
        context = StepContext(self._runtime.options.current_scale(), checked=True)
        work = TensorWork(exchange, context)
        try:
            work.add(range(len(tensors)), list(tensors.values()))
            work.attempt.close(detached=bool(detached))
        except BaseException:
            exchange.drain()  # The other ranks must hear of it.
            raise
        self._latest.update(dict.fromkeys(tensors, handle := Handle(work)))
        return handle

    def _describe(self, item: tuple[str, torch.Tensor]) -> TensorSpec:
        name, tensor = item
        if not (isinstance(name, str) and torch.is_tensor(tensor)):
            raise TypeError(f"tensors must map names to tensors, not {name!r} to a {type(tensor)}")
        if hasattr(tensor, "to_local") or tensor.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(
                f"{name!r} is distributed or compressed; pass its to_local() or to_dense()"
            )
        shape, before = tuple(tensor.shape), self._runtime.store.declared.get(name)
        if before not in (None, shape):
            raise ValueError(
                f"{name!r} had shape {before}, and now has {shape}; give it a new name"
            )
        return TensorSpec(name, shape, check_dtype(name, dtype_name(tensor.dtype)))


def _transport(
    group: Any, device: torch.device | None
) -> tuple[Hashable, Callable[[], Group | None]]:
    """A name for the ranks, and what connects them."""
    if dist.is_initialized() and not hasattr(group, "process_set_id"):
        if dist.get_rank(group) < 0:
            return None, lambda: None
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        return tuple(ranks), functools.partial(torch_distributed.connect, group, device)
    if not is_running("horovod.torch"):
        raise RuntimeError(
            "average has no ranks to average over; call torch.distributed.init_process_group() or "
            "horovod.torch.init() first"
        )
    from ..transport import horovod_torch, horovod_unnamed

    horovod_unnamed.install()
    process_set = group or sys.modules["horovod.torch"].global_process_set
    return process_set.process_set_id, functools.partial(horovod_torch.connect, process_set)
