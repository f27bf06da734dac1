"""Local steps under DistributedDataParallel, whose own messages are kept within the host."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ... import seams
from ...compressors import Compressor
from ...seams import internals
from ...state import TensorSpec
from ...transport.torch_distributed import connect
from .hosts import Hosts, distributed_hosts, own_host
from .replica import Replica
from .steps import LocalSteps

_JOIN_REFUSAL = (
    "a host that has joined would not come to the meetings of local_steps. Give every rank the "
    "same number of steps, and leave DDP's join() out."
)
# The model's `process_group` stays as it is, since DDP refuses to be copied with any other.
_hosts: weakref.WeakKeyDictionary[torch.nn.Module, LocalDdp] = weakref.WeakKeyDictionary()


class LocalDdp(Replica):
    """Making it is collective."""

    def __init__(
        self,
        compression: Compressor,
        model: DistributedDataParallel,
        specs: Mapping[torch.Tensor, TensorSpec],
        optimizers: list[Optimizer],
    ) -> None:
        internals.check("local steps under ddp", "torch")
        self._model, self._options = weakref.ref(model), compression._runtime.options
        self._weights, self._specs = list(specs), list(specs.values())
        self._everyone, self._device = model.process_group, model.device
        self.group = connect(self._everyone, self._device)
        self.loop = LocalSteps(compression, self, optimizers, warn=dist.get_rank() == 0)
        self.loop.shared.connect()
        self._seen: set[int] = set()
        self.successor: Callable[[dist.GradBucket], Any] | None = None
        _install()
        _hosts[model] = self
        _regroup(model, self.host)

    def __reduce__(self) -> tuple[Any, ...]:
        """DDP registers no hook on a copy of itself, so the copy needs nothing of ours."""
        return dict, ()

    def give_way(self, successor: Callable[[dist.GradBucket], Any]) -> None:
        self.successor = successor
        if (model := self._model()) is not None and _hosts.get(model) is self:
            del _hosts[model]
            _regroup(model, self._everyone)

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if (model := self._model()) is not None and model._join_config.enable:
            raise ValueError(_JOIN_REFUSAL)
        identities = list(map(id, bucket.parameters()))
        if not self._seen or identities[0] in self._seen:  # An error may have cut a pass short.
            self._seen = set()
            self.loop.compression._runtime.ledger.note_gradient()
        self._seen.update(identities)
        mean = allreduce_hook(self.host, bucket)
        if len(self._seen) == len(self._weights):
            self._seen = set()
            # This puts the step's end behind the callback in which DDP writes the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self.loop.after_backward))
        return mean

    def weights(self) -> Sequence[torch.Tensor]:
        return self._weights

    def describe(self, index: int) -> TensorSpec:
        return self._specs[index]

    def find_hosts(self) -> Hosts:
        own = own_host(self.group, self._options.hierarchical)
        hosts, self.host = distributed_hosts(self._everyone, own, self.group, self._device)
        return hosts

    def buffers(self) -> Sequence[torch.Tensor]:
        model: Any = self._model()
        if model is None or not getattr(model, "forward_sync_buffers", model.broadcast_buffers):
            return ()
        named = model.module.named_buffers()
        return [buffer for name, buffer in named if name not in model.parameters_to_ignore]

    def broadcast(self, buffers: Sequence[torch.Tensor], source: int) -> None:
        dist._broadcast_coalesced(self._everyone, [b.data for b in buffers], 1 << 26, source)


def _regroup(model: Any, group: dist.ProcessGroup) -> None:
    model.reducer._update_process_group(group)


@functools.cache
def _install() -> None:
    parameters = "tensors buffer_size authoritative_rank"

    @seams.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", parameters)
    def broadcast(original: seams.Original, model: Any, *args: Any, **kwargs: Any) -> None:
        if (ours := _hosts.get(model)) is None:
            return original(model, *args, **kwargs)
        _, *arguments = seams.arguments(original, model, *args, **kwargs).values()
        return dist._broadcast_coalesced(ours.host, *arguments)
