"""Local steps under Horovod's optimizer, in the place of a `Synchronizer`.

Every collective of Horovod's waits for a coordinator on rank 0. So the ranks of a host average
their gradients through a process group of PyTorch's, which they make for themselves.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import horovod.torch as hvd
import torch
import torch.distributed as dist
from horovod.torch.optimizer import _DistributedOptimizer

from ... import seams
from ...compressors import Compressor
from ...state import TensorSpec
from ...transport.ballots import NamedBallots
from ...transport.group import JOIN_REFUSAL, Group, Solo, is_elastic
from ...transport.horovod_torch import connect
from ...transport.torch_distributed import lend
from ..local.hosts import Hosts, Summer, new_token, own_host
from ..local.replica import Replica
from ..local.steps import PATIENCE_SECONDS, LocalSteps
from .owners import claim
from .sparse import SparseGradients
from .weights import Weights

T = TypeVar("T")

_ELASTIC_REFUSAL = (
    "local_steps needs a fixed set of hosts. Leave it out of an elastic job, or restart the job "
    "from a checkpoint when its hosts change."
)
_connected: weakref.WeakSet[LocalOptimizer] = weakref.WeakSet()


class LocalOptimizer(Replica):
    def __init__(self, optimizer: _DistributedOptimizer, compression: Compressor) -> None:
        if is_elastic():
            raise ValueError(_ELASTIC_REFUSAL)
        self.optimizer, self.compression = optimizer, compression
        self._runtime, process_set = compression._runtime, optimizer.process_set
        self._runtime.join(("torch", process_set.process_set_id), lambda: connect(process_set))
        self.group = connect(process_set) or Solo()
        self._weights = Weights(optimizer, self._runtime)
        self._steps = LocalSteps(compression, self, [optimizer], warn=process_set.rank() == 0)
        #: Whether the gradients are this rank's own, and not yet the means of a step that counted.
        self._own = True
        #: Ranks may list the weights in different orders.
        self._by_name: list[torch.Tensor] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)
        self._enlist()

    @torch.compiler.disable
    def synchronize(self) -> None:
        """A second call for the same gradients is no step, since a host that skips makes none."""
        self._enlist()
        if self.group.size > 1 and self._steps.shared.exchange is None:
            # A rank without local steps begins so too, and the handshake then names the option.
            SparseGradients(self.optimizer, self._runtime).agree(self.group, {})
            self._steps.shared.connect()
            _connected.add(self)
            _install()
        if self._average() if self.group.size > 1 else self._own:
            self._own = False
            self._steps.after_backward()
        self.optimizer._synchronized = True

    def before_unscale(self, scaler: Any) -> None:
        self.optimizer.synchronize()

    @torch.compiler.disable
    def step(
        self, update: Callable[[Callable[[], T] | None], T], closure: Callable[[], T] | None
    ) -> T:
        optimizer, synchronizes = self.optimizer, self.optimizer._should_synchronize

        def reduced() -> Any:
            loss = closure() if closure else None
            if synchronizes:
                optimizer.synchronize()
            optimizer._synchronized = False
            return loss

        if closure is None:
            reduced()
        optimizer._should_synchronize = False
        try:
            return update(closure and reduced)
        finally:
            optimizer._should_synchronize, self._own = synchronizes, True

    def zero_grad(self) -> None:
        self._own = True

    def reset(self) -> None:
        """Nothing is in flight between calls."""

    def retire(self) -> None:
        _remove(self._hooks)

    def weights(self) -> Sequence[torch.Tensor]:
        return self._weights.trained

    def describe(self, index: int) -> TensorSpec:
        return self._weights.describe(self._weights.trained[index])

    def find_hosts(self) -> Hosts:
        group, device = self.group, self._weights.trained[0].device
        own = own_host(group, self._runtime.options.hierarchical)
        name = f"hvd_compress.meeting.{new_token(group)}"
        how = {"name": f"{name}.sum", "op": hvd.Sum, "process_set": self.optimizer.process_set}
        across = Summer(group.rank, group.size, device, functools.partial(hvd.allreduce_, **how))
        return Hosts(_connect_host(group, own, device), across, NamedBallots(group, name))

    def _enlist(self) -> None:
        if self._weights.have_changed():
            arrived = functools.partial(_note_gradient, weakref.ref(self))
            for weight in self._weights.enlist():
                claim(weight, self)
                self._hooks.append(weight.register_post_accumulate_grad_hook(arrived))
            specs = self._weights.specs()
            self._by_name = sorted(specs, key=lambda weight: specs[weight].key)

    @torch.no_grad()
    def _average(self) -> bool:
        """Say if any rank of the host had new gradients.

        As in Horovod, a weight that no rank has used gets zeros. Sparse gradients travel densely.
        """
        inside, weights = self._steps.shared.hosts.inside, self._by_name
        always = isinstance(self.optimizer, torch.optim.SparseAdam)
        facts = [[w.requires_grad or w.grad is not None, *_sparseness(w.grad)] for w in weights]
        (new, joined, _), *found = self._add_up_flags([[self._own, 0, 0], *facts])
        if joined:
            raise RuntimeError(JOIN_REFUSAL)
        if not new:
            return False
        used = [(w, sparse and dims // sparse) for w, (n, sparse, dims) in zip(weights, found) if n]
        means = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w, _ in used]
        inside.add_up(means, (self.group.size if self.optimizer.op == hvd.Sum else 1) / inside.size)
        for (weight, dimensions), mean in zip(used, means):
            weight.grad = mean.to_sparse(dimensions or 1) if dimensions or always else mean
        return True

    def _add_up_flags(self, rows: list[list[int]]) -> list[list[int]]:
        sums = torch.tensor(rows, dtype=torch.float32, device="cpu")
        self._steps.shared.hosts.inside.add_up([sums])
        return sums.int().tolist()

    def _announce_join(self) -> None:
        with contextlib.suppress(RuntimeError):  # Another rank may have freed this optimizer.
            self._add_up_flags([[0, 1, 0]] * (1 + len(self._by_name)))


@functools.cache
def _install() -> None:
    @seams.wrap(hvd, "join", "device")
    def join(original: seams.Original, *args: object, **kwargs: object) -> Any:
        """Horovod does not know the hosts' own groups, in which ranks that go on would wait."""
        threads = [threading.Thread(target=o._announce_join, daemon=True) for o in _connected]
        for thread in threads:
            thread.start()
        last = original(*args, **kwargs)
        for thread in threads:
            thread.join(PATIENCE_SECONDS)
        return last


def _sparseness(gradient: torch.Tensor | None) -> tuple[int, int]:
    """Whether it is sparse, and in how many dimensions."""
    return (1, gradient.sparse_dim()) if gradient is not None and gradient.is_sparse else (0, 0)


def _note_gradient(owner: weakref.ref[LocalOptimizer], weight: torch.Tensor) -> None:
    if ours := owner():
        ours._own = True


def _remove(hooks: list[torch.utils.hooks.RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _connect_host(group: Group, host: Sequence[int], device: torch.device) -> Summer:
    """On all ranks. The first of each host tells the others where to find it."""
    rank, size, store = host.index(group.rank), len(host), None
    if rank == 0 < size - 1:
        store = dist.TCPStore("localhost", 0, size, True, wait_for_workers=False)
    places = group.gather_json(__name__, [socket.gethostname(), store and store.port])
    if size == 1:
        return Summer(rank, size, device, lambda tensor: None)
    machine, port = places[host[0]]
    store = store or dist.TCPStore(
        "localhost" if machine == socket.gethostname() else machine, port
    )
    on_nccl = device.type == "cuda" and dist.is_nccl_available()
    backend = getattr(dist, "ProcessGroupNCCL" if on_nccl else "ProcessGroupGloo")(
        store, rank, size
    )
    device = device if on_nccl else torch.device("cpu")
    return Summer(rank, size, device, lambda tensor: backend.allreduce([lend(tensor)]).wait())
