"""Sparse gradients, which bypass the codec: ranks gather each other's rows."""

from __future__ import annotations

from collections.abc import Callable

import horovod.torch as hvd
import torch

from ..stats import Ledger


def start_gather(
    key: str,
    gradient: torch.Tensor,
    summed: bool,
    process_set: hvd.ProcessSet,
    ledger: Ledger,
) -> Callable[[], torch.Tensor]:
    """Send a coalesced gradient. Calling the result waits for the mean, with repeats summed."""
    ranks, name = process_set.size(), f"hvd_compress.sparse.{key}"
    home = gradient.device if hvd.nccl_built() else "cpu"
    wide = torch.promote_types(gradient.dtype, torch.float32)  # Horovod cannot carry bfloat16.
    parts = gradient.indices().t().contiguous().to(home), gradient.values().to(home, wide)
    handles = [
        hvd.allgather_async(part.contiguous(), f"{name}.{number}", process_set)
        for number, part in enumerate(parts)
    ]
    ledger.bypass(key, sum(part.nbytes for part in parts), ranks)

    def wait() -> torch.Tensor:
        indices, values = map(hvd.synchronize, handles)
        values = values if summed else values / ranks
        total = torch.sparse_coo_tensor(indices.t(), values, gradient.shape, check_invariants=False)
        return total.coalesce().to(gradient.device, gradient.dtype)

    return wait


def as_sparse(gradient: torch.Tensor, dimensions: int) -> torch.Tensor:
    """The gradient, coalesced, with this many sparse dimensions."""
    if gradient.is_sparse and gradient.sparse_dim() == dimensions:
        return gradient.coalesce()
    return gradient.to_dense().to_sparse(dimensions)
