"""The time and memory of an exchange as the model grows, each size in a launch of its own.

python -m benchmarks.memory [--millions 25 100 250] [--one-tensor]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import psutil

from hvd_compress import OneBit
from hvd_compress.cli import launch

_TENSOR_VALUES, _STEPS = 5 * 10**6, 12


def measure(values: int, one_tensor: bool) -> None:
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.set_num_threads(1)
    length = values if one_tensor else _TENSOR_VALUES
    weights = [torch.empty(length, requires_grad=True) for _ in range(values // length)]
    for weight in weights:
        weight.grad = torch.ones(length)
    compression = OneBit(exchange="sharded")  # The exchange with the most state.
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), compression=compression)
    before, times, held = psutil.Process().memory_info().rss, [], []
    for _ in range(_STEPS):
        for weight in weights:
            weight.grad.fill_(1 + hvd.rank())
        hvd.barrier()
        started = time.perf_counter()
        optimizer.synchronize()
        times.append(time.perf_counter() - started)
        held.append((psutil.Process().memory_info().rss - before) / (4 * values))
    if abs(weights[-1].grad[-(10**6) :].mean() - (1 + hvd.size()) / 2) > 0.01:
        sys.exit("the mean is wrong")
    seconds = statistics.median(times)
    if hvd.rank() == 0:
        print(
            f"{values / 1e6:.0f}M values: {seconds * 1e3:.0f} ms, {seconds / values * 1e9:.2f} ns "
            f"a value; memory {held[1]:.3f} times the gradients' after 2 steps, and {held[-1]:.3f} "
            f"after {_STEPS}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[25, 100, 250])
    parser.add_argument("--one-tensor", action="store_true")
    args = parser.parse_args()
    if launch.is_a_rank():
        return measure(args.millions[0] * 10**6, args.one_tensor)
    for millions in args.millions:
        own = ["--millions", str(millions), *["--one-tensor"] * args.one_tensor]
        launch.run_ranks(2, ["-m", "benchmarks.memory", *own]).check_returncode()


if __name__ == "__main__":
    main()
