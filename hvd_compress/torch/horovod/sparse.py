"""Sparse gradients under Horovod, which go around the codec: ranks gather each other's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import horovod.torch as hvd
import torch
from horovod.torch.optimizer import _DistributedOptimizer

from ...exchange import Runtime
from ...policies import rules
from ...stats import BYPASSED, TensorStats
from ...transport.group import Group


class SparseGradients:
    def __init__(self, optimizer: _DistributedOptimizer, runtime: Runtime) -> None:
        self._optimizer, self._runtime = optimizer, runtime
        #: Each weight whose gradient is sparse, with its number of sparse dimensions, by key.
        self._weights: dict[str, tuple[torch.Tensor, int]] = {}
        self._bypassed: list[str] = []

    def agree(self, group: Group, parameters: Mapping[str, torch.Tensor]) -> set[str]:
        """The keys that go around the exchange.

        A weight is sparse on all ranks if it is on any, even on those that did not use it.
        """
        always = int(isinstance(self._optimizer, torch.optim.SparseAdam))
        own = {key: dimensions for key, (_, dimensions) in self._weights.items()}
        for key, parameter in parameters.items():
            if parameter.grad is not None and parameter.grad.is_sparse:
                own[key] = parameter.grad.sparse_dim()
            elif always:
                own.setdefault(key, always)
        everyone = group.gather_json("hvd_compress.sparse", own)
        self._weights = {
            key: (parameter, dimensions)
            for key, parameter in parameters.items()
            if (dimensions := max(theirs.get(key, 0) for theirs in everyone))
        }
        densify = self._optimizer.sparse_as_dense or rules.moves_every_weight(self._runtime.options)
        self._bypassed = [] if densify else list(self._weights)
        return set(self._bypassed)

    def exchange(self) -> bool:
        """Give the sparse means, after the dense ones. Say if those that bypassed are finite."""
        for parameter, dimensions in () if self._bypassed else self._weights.values():
            if parameter.grad is not None:
                parameter.grad = _as_sparse(parameter.grad, dimensions)
        waits = {key: self._start(key) for key in self._bypassed}
        finite = True
        for key, wait in waits.items():
            parameter, mean = self._weights[key][0], wait()
            if parameter.requires_grad or mean._nnz():  # A frozen weight gets no gradient.
                parameter.grad = mean
            finite = finite and bool(mean.values().isfinite().all())
        return finite

    def _start(self, key: str) -> Callable[[], torch.Tensor]:
        """Send a gradient. Calling the result waits for the mean, with repeats summed."""
        (parameter, dimensions), process_set = self._weights[key], self._optimizer.process_set
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradient = _as_sparse(gradient.detach(), dimensions)
        ranks, name = process_set.size(), f"hvd_compress.sparse.{key}"
        home = gradient.device if hvd.nccl_built() else "cpu"
        wide = torch.promote_types(gradient.dtype, torch.float32)  # Horovod cannot carry bfloat16.
        parts = gradient.indices().t().contiguous().to(home), gradient.values().to(home, wide)
        handles = [
            hvd.allgather_async(part.contiguous(), f"{name}.{number}", process_set)
            for number, part in enumerate(parts)
        ]
        size = sum(part.nbytes for part in parts)
        sent = TensorStats(BYPASSED, size, size)
        self._runtime.count_sparse(key, sent, process_set.rank(), ranks)

        def wait() -> torch.Tensor:
            indices, values = map(hvd.synchronize, handles)
            values = values if self._optimizer.op == hvd.Sum else values / ranks
            total = torch.sparse_coo_tensor(
                indices.t(), values, gradient.shape, check_invariants=False
            )
            return total.coalesce().to(gradient.device, gradient.dtype)

        return wait


def _as_sparse(gradient: torch.Tensor, dimensions: int) -> torch.Tensor:
    """The gradient, coalesced, with this many sparse dimensions."""
    if gradient.is_sparse and gradient.sparse_dim() == dimensions:
        return gradient.coalesce()
    return gradient.to_dense().to_sparse(dimensions)
