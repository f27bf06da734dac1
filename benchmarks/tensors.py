"""What a step costs as tensors and buckets multiply, on 2 ranks of Horovod's PyTorch optimizer.

python -m benchmarks.tensors
"""

from __future__ import annotations

import gc
import statistics
import sys
import time
from collections.abc import Callable

import psutil

from hvd_compress import OneBit
from hvd_compress.cli import launch
from hvd_compress.stats import format_bytes, format_table

_VALUES, _STEPS = 4096, 15
#: The tensors, and how many of them fill a bucket.
_CASES = [(500, 1024), (5000, 1024), (5000, 40), (5000, 4)]


def count_calls(step: Callable[[], None]) -> int:
    """Calls of Python and built-in functions. The least count has the fewest polls in it."""
    counts = []

    def note(frame: object, event: str, argument: object) -> None:
        counts[-1] += event in ("call", "c_call")

    for _ in range(3):
        counts.append(0)
        sys.setprofile(note)
        step()
        sys.setprofile(None)
    return min(counts)


def measure(tensors: int, per_bucket: int, compressed: bool) -> tuple[float, int, int]:
    """A step's seconds, its calls, and the memory that the process has gained."""
    import horovod.torch as hvd
    import torch

    weights = [torch.zeros(_VALUES, requires_grad=True) for _ in range(tensors)]
    for weight in weights:
        weight.grad = torch.ones(_VALUES)
    before, optimizer = psutil.Process().memory_info().rss, torch.optim.SGD(weights, 1e-3)
    if compressed:
        compression = OneBit(min_bytes=0, bucket_bytes=4 * _VALUES * per_bucket)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)

    def step() -> None:
        optimizer.zero_grad()
        sum(weights).sum().backward()
        optimizer.step()

    times = []
    for _ in range(_STEPS):
        hvd.barrier()
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    gained = psutil.Process().memory_info().rss - before
    return statistics.median(times), min(hvd.allgather_object(count_calls(step))), gained


def run_case(tensors: int, per_bucket: int) -> None:
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.set_num_threads(1)
    plain = measure(tensors, per_bucket, compressed=False)
    gc.collect()
    seconds, calls, gained = measure(tensors, per_bucket, compressed=True)
    if hvd.rank() == 0:
        added = f"{(seconds - plain[0]) * 1e3:.1f} ms", str(calls - plain[1]), format_bytes(gained)
        row = str(tensors), str(-(-tensors // per_bucket)), *added
        print(format_table([("tensors", "buckets", "added time", "calls", "memory"), row], left=0))


def main() -> None:
    if launch.is_a_rank():
        return run_case(*map(int, sys.argv[1:]))
    for case in _CASES:
        launch.run_ranks(2, ["-m", "benchmarks.tensors", *map(str, case)]).check_returncode()


if __name__ == "__main__":
    main()
