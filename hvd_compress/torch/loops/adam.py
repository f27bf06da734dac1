"""Takes much of the codec's noise out of Adam's second moment.

Feedback cancels the noise in Adam's first moment over a few steps. But its square stays in the
second, and would shrink every step as a lower learning rate does. A rotated codec's noise is a
known share of the squares in each block of a mean, so Adam's last addition of it is taken back.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...kernels import BLOCK, Kernels, Table, Tensors, make_pieces
from ...kernels.torch import TorchKernels, is_capturing
from ...policies import noise
from ..work import device_of, local, staged


class _Update(NamedTuple):
    """Adam has just added `newest` times the squares of `mean` to `moment`."""

    mean: torch.Tensor
    moment: torch.Tensor
    newest: float


class _Correction(NamedTuple):
    """A moment's partial block has other factors than its whole ones, and so a row of its own."""

    table: Table
    #: For each row, the number of its moment.
    moments: list[int]


#: For each optimizer, its latest corrections. A device keeps its copy of a table while that lives.
_kept: weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[..., _Correction]]
_kept = weakref.WeakKeyDictionary()
_MOST_KEPT = 8


@torch.no_grad()
def remove_noise(
    optimizer: torch.optim.Optimizer,
    coded: Iterable[torch.Tensor],
    inflation: float,
    kernels: Kernels,
) -> bool:
    """Call it right after a step of a plain Adam. It says whether it changed any moment."""
    # A GradScaler may have had a fused step skipped.
    if inflation == 1 or getattr(optimizer, "found_inf", False):
        return False
    # A CUDA graph would replay the kernel with a table that may have been freed.
    capturing = is_capturing()
    others, by_device = [], collections.defaultdict(list)
    for update in _updates(optimizer, set(map(id, coded))):
        # In 16 bits, a step's noise is about as large as the moment's rounding.
        if update.moment.dtype == torch.float32 and not capturing:
            by_device[update.moment.device].append(update)
        else:
            others.append(update)
    if optimizer not in _kept:
        _kept[optimizer] = functools.lru_cache(_MOST_KEPT)(_correction)
    for device, updates in by_device.items():
        # The gradients may have been coded on the host, but the moments need not go there.
        here = kernels if device == device_of(kernels) else TorchKernels(device)
        facts = tuple((update.moment.numel(), update.newest) for update in updates)
        _subtract(updates, _kept[optimizer](facts, inflation), here)
    if others:
        _shrink(others, inflation)
    return bool(by_device or others)


def is_plain_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has squared the gradients as they are, and divides by that very moment."""
    horovods = "_hvd_compress" in vars(optimizer)  # Horovod makes a subclass of the user's class.
    kind = type(optimizer).__base__ if horovods else type(optimizer)
    groups, decoupled = optimizer.param_groups, kind is torch.optim.AdamW
    return kind in (torch.optim.Adam, torch.optim.AdamW) and not any(
        g["amsgrad"] or (g["weight_decay"] and not g.get("decoupled_weight_decay", decoupled))
        for g in groups
    )


def _updates(optimizer: torch.optim.Optimizer, ids: set[int]) -> Iterator[_Update]:
    for group in optimizer.param_groups:
        newest = 1 - float(group["betas"][1])
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if id(weight) in ids and weight.grad is not None and "exp_avg_sq" in state:
                yield _Update(local(weight.grad), local(state["exp_avg_sq"]), newest)


def _correction(facts: Sequence[tuple[int, float]], inflation: float) -> _Correction:
    """For moments of these sizes, each with Adam's factor for its newest squares."""
    sizes, newest = map(np.array, zip(*facts))
    tails = sizes % BLOCK
    offsets, lengths = np.stack([0 * sizes, sizes - tails]), np.stack([sizes - tails, tails])
    used = lengths > 0
    moments, filled = used.nonzero()[1], lengths[used].clip(max=BLOCK)
    tensors = Tensors(sizes[moments].tolist())
    share, floor = noise.in_block(inflation, filled)
    tensors.rows["residual_scale"] = share * newest[moments] / filled
    tensors.rows["momentum_scale"] = floor / filled
    pieces = make_pieces(tensor=range(len(moments)), offset=offsets[used], size=lengths[used])
    return _Correction(Table(tensors, pieces), moments.tolist())


def _subtract(updates: Sequence[_Update], correction: _Correction, kernels: Kernels) -> None:
    """Take the same amount from each value of a block, since its noise is even."""
    means, moments, _ = zip(*updates)
    lent, tensors = staged(moments, kernels), correction.table.tensors
    columns = {"gradient": staged(means, kernels), "residual": list(map(kernels.flat, lent))}
    try:
        for column, arrays in columns.items():
            tensors.bind(column, range(len(tensors.sizes)), [arrays[i] for i in correction.moments])
        kernels.denoise(correction.table)
    finally:  # The table must not keep the gradients alive.
        tensors.unbind("gradient", "mean", "residual")
    for moment, copy in zip(moments, lent):
        if copy is not moment:
            moment.copy_(copy)


def _shrink(updates: Sequence[_Update], inflation: float) -> None:
    """Take the same share from each value's own square, where the kernel cannot run."""
    means, moments, newest = zip(*updates)
    gains = [noise.step_gain(noise.in_tensor(inflation, mean.numel())) for mean in means]
    shares = [own * (gain**-2 - 1) for own, gain in zip(newest, gains)]
    torch._foreach_addcmul_(moments, means, means, shares)
    torch._foreach_abs_(moments)  # Denormals may have been rounded below zero.
