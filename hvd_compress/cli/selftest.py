"""What `doctor` runs on two ranks: `python -m hvd_compress.cli.selftest FRAMEWORK`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..compressors import Compressor, OneBit

PASSED = "the self-test passed"
DDP = "DDP"
_SIZE = 1 << 16
# Each of two ranks adds an independent error of 0.76 of its gradient.
_MOST_ERROR = 0.85


def _gradient(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(_SIZE, np.float32)


def _through_torch(compression: Compressor) -> tuple[Any, np.ndarray]:
    import horovod.torch as hvd
    import torch

    hvd.init()
    weight = torch.zeros(_SIZE, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), compression=compression)
    weight.backward(torch.from_numpy(_gradient(hvd.rank())))
    optimizer.step()
    return hvd, np.asarray(weight.grad)


def _through_ddp(compression: Compressor) -> tuple[Any, np.ndarray]:
    import torch

    from ..torch import attach
    from .torch_ranks import TorchRanks

    ranks, layer = TorchRanks(), torch.nn.Linear(_SIZE, 1, bias=False)
    attach(compression, model := torch.nn.parallel.DistributedDataParallel(layer))
    model(torch.from_numpy(_gradient(ranks.rank()))).backward()
    return ranks, np.asarray(layer.weight.grad).ravel()


def _through_tensorflow(compression: Compressor) -> tuple[Any, np.ndarray]:
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    weight = tf.Variable(tf.zeros(_SIZE))
    with tf.GradientTape() as tape:
        loss = weight * _gradient(hvd.rank())
    tape = hvd.DistributedGradientTape(tape, compression=compression)
    return hvd, tape.gradient(loss, weight).numpy()


def main(framework: str) -> None:
    compression = OneBit(ef=True)
    routes = {"torch": _through_torch, "tensorflow": _through_tensorflow, DDP: _through_ddp}
    hvd, got = routes[framework](compression)
    if hvd.size() != 2:
        sys.exit(f"the two ranks did not meet: each sees a job of {hvd.size()}")
    if len(set(hvd.allgather_object(got.tobytes()))) > 1:
        sys.exit("the ranks got different means")
    wanted = (_gradient(0) + _gradient(1)) / 2
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error < _MOST_ERROR:
        sys.exit(f"the mean is wrong: its relative error is {error:.2f}")
    hvd.shutdown()
    print(f"{PASSED}, with {compression.stats().ratio:.0f} times fewer bytes")


if __name__ == "__main__":
    main(sys.argv[1])
