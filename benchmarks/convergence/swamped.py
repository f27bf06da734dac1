"""The share of a pretrained model's weights whose coding noise swamps their own gradient.

python -m benchmarks.convergence.swamped [MODEL ...]
"""

from __future__ import annotations

import sys

import numpy as np
import torch

from benchmarks.inprocess import Cluster
from hvd_compress import OneBit
from hvd_compress.state import TensorSpec

from .tasks import FineTune

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
_RANKS, _FIRST_STEPS, _COUNTED_STEPS = 2, 6, 16


def swamped(source: str) -> float:
    """Of the inner matrices, with noise of over twice their gradient's mean square."""
    task = FineTune()
    task.source, task.length, task.batch_size = source, 64, 4 * _RANKS
    model = task.model().float()
    inner = {
        n: w for n, w in model.named_parameters() if w.ndim == 2 and (".h." in n or ".layers." in n)
    }
    model.requires_grad_(False)
    weights = [weight.requires_grad_() for weight in inner.values()]
    specs = [TensorSpec(name, tuple(weight.shape)) for name, weight in inner.items()]
    cluster = Cluster([OneBit() for _ in range(_RANKS)], specs)
    excess = [np.zeros(spec.size, np.float32) for spec in specs]
    for step in range(_FIRST_STEPS + _COUNTED_STEPS):
        losses = (task.loss(model, *task.batch(0, step, rank, _RANKS)) for rank in range(_RANKS))
        gradients = [[g.numpy().ravel() for g in torch.autograd.grad(x, weights)] for x in losses]
        exact = [sum(own) / _RANKS for own in zip(*gradients)]
        cluster.step(gradients)
        for total, mean, wanted in zip(excess, gradients[0], exact) if step >= _FIRST_STEPS else ():
            total += (mean - wanted) ** 2 - 2 * wanted**2
    return sum(np.count_nonzero(total > 0) for total in excess) / sum(map(len, excess))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(f"{name}: {swamped(name):.1%}", flush=True)
