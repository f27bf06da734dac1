"""Counts what a step asks of a device, and times the Python that asks for it. It needs no GPU.

TRITON_INTERPRET=1 python -m benchmarks.device
"""

from __future__ import annotations

import collections
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from hvd_compress import Compressor, OneBit
from hvd_compress.cli.bench.torch_models import gpt2
from hvd_compress.config.options import DEFAULT_BUCKET_BYTES
from hvd_compress.exchange import Outcome
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.kernels.triton import TritonKernels
from hvd_compress.state import arenas
from hvd_compress.stats import format_table
from hvd_compress.torch import back_ends
from hvd_compress.torch.horovod.speculation import Speculation
from hvd_compress.torch.loops.loop import Loop, describe
from hvd_compress.transport.group import Collective, Group, Progress

# What makes the host wait for a GPU. On the CPU, only the calls themselves show it.
_WAITS = {"cpu", "item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__"}
_FREE = {"empty", "detach", "lift_fresh", "_unsafe_view"}
_FRONT_ENDS = ("ddp", "horovod")
_DDP_BUCKET_VALUES = 25 << 18
# Shorter messages may be a roll call or a vote, which the host reads.
_PAYLOAD_BYTES = 4096
# The first steps also find the silent weights, and each of them samples the scales.
_FIRST_STEP = 16
# One step of each run of five samples the scales.
_TIMED_RUNS, _RUN_STEPS = 7, 5


class Counts(collections.Counter):
    """`with counts.taken()` counts the waits, and the operations in torch with their bytes."""

    paused = False

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        counts, upload = self, TorchKernels.upload

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
                result = op(*args, **kwargs or {})
                if not (counts.paused or op.is_view or op.overloadpacket.__name__ in _FREE):
                    arrays = [a for a in tree_leaves([args, result]) if torch.is_tensor(a)]
                    counts.update(torch=1, bytes=sum(array.nbytes for array in arrays))
                return result

        def counted_wait(original: Callable[..., Any]) -> Callable[..., Any]:
            def wait(*arguments: Any) -> Any:
                self["waits"] += 1
                return original(*arguments)

            return wait

        def counted_upload(kernels: TorchKernels, values: np.ndarray) -> Any:
            self.update(uploads=1, bytes=values.nbytes)
            return upload(kernels, values)

        # On a GPU, `surely` gives up where on the CPU it looks.
        as_on_a_gpu = mock.patch.multiple(
            TorchKernels, upload=counted_upload, surely=lambda *_: False
        )
        waits = {name: counted_wait(getattr(torch.Tensor, name)) for name in _WAITS}
        with Operations(), mock.patch.multiple(torch.Tensor, **waits), as_on_a_gpu:
            yield

    @property
    def operations(self) -> int:
        """A wait is a copy to the host, so it is an operation too."""
        return sum(self[kind] for kind in ("launches", "torch", "uploads", "messages", "waits"))


class Echo(Group):
    """Rank 0 among ranks that all send what it does."""

    progress = Progress.QUEUE

    def __init__(self, size: int, ordered: bool, counts: Counts) -> None:
        self.size, self.local_size, self.ordered, self._counts = size, 1, ordered, counts

    def start(self, collective: Collective) -> Any:
        data, counts = collective.data, self._counts
        if isinstance(data, np.ndarray):
            return np.tile(data, self.size)
        counts.paused = True
        received = data.repeat(self.size) if collective.kind == "allgather" else data.clone()
        counts.paused = False
        counts.update(messages=1, bytes=data.nbytes + received.nbytes)
        return received

    def result(self, handle: Any) -> Any:
        return handle


class InstantEcho(Echo):
    """Copies a payload only the first time, since a network's work takes none of Python's time."""

    def start(self, collective: Collective) -> Any:
        if collective.cache is None or len(collective.data) < _PAYLOAD_BYTES:
            collective.cache = super().start(collective)
        return collective.cache


@contextlib.contextmanager
def accesses(note: Callable[[str, int, np.ndarray, int], None]) -> Iterator[None]:
    """Give `note` the kind, program, addresses and width of each interpreted access to memory."""

    def spy(kind: str, name: str, pointers: int, mask: int) -> Any:
        original = getattr(InterpreterBuilder, name)

        def access(builder: Any, *arguments: Any) -> Any:
            at, used = arguments[pointers], arguments[mask].data.astype(bool)
            width = max(at.get_element_ty().primitive_bitwidth // 8, 1)
            note(kind, builder.grid_idx[0], at.data[used], width)
            return original(builder, *arguments)

        return mock.patch.object(InterpreterBuilder, name, access)

    load, store = spy("read", "create_masked_load", 0, 1), spy("write", "create_masked_store", 0, 2)
    with load, store, spy("add", "create_atomic_rmw", 1, 3):
        yield


def _stepper(
    compression: Compressor,
    shapes: Sequence[Sequence[int]],
    group: Group,
    front_end: str,
    first: int = _FIRST_STEP,
) -> Callable[[list[torch.Tensor]], None]:
    """What takes gradients through a step as this front end does."""
    runtime = compression._runtime
    weights = [torch.empty(shape) for shape in shapes]
    specs = [describe(runtime, f"w{i}", f"w{i}", weight) for i, weight in enumerate(weights)]
    with mock.patch.dict(os.environ, HVD_COMPRESS_BACKEND="triton"):
        loop = Loop(compression, [optimizer := torch.optim.SGD(weights)], warn=False)
        loop.connect(weights, specs, group, back_ends.choose(runtime, {weights[0].device}))
    for state in runtime.store.tensors.values():
        state.step, state.learnt["silent"] = first, np.zeros(0, np.float32)
    numbers = np.cumsum([weight.numel() for weight in weights]) // _DDP_BUCKET_VALUES
    if front_end == "horovod":  # Its hooks hand over the first gradient, and then whole buckets.
        reducers = loop.exchange.prepare(loop.context([])).reducers
        ends = sorted({0, *(max(reducer.bucket.table.indices) for reducer in reducers)})
        numbers = np.searchsorted(ends, range(len(weights)))
    batches = [np.flatnonzero(numbers == number).tolist() for number in np.unique(numbers)]

    def step(gradients: list[torch.Tensor]) -> None:
        work = loop.start(loop.context([], revocable=front_end == "horovod"))
        early = Speculation(work) if front_end == "horovod" else None
        for indices in batches:
            (early or work).add(indices, [gradients[i] for i in indices])
        if early:
            work.add(range(len(gradients)), gradients)
            early.verify()
        outcome = loop.wait(work)
        assert outcome is Outcome.FINITE
        loop.deliver(work, finite=True, applied_next=bool(early))
        loop.after_step(optimizer)

    return step


def count_step(
    compression: Compressor,
    shapes: Sequence[Sequence[int]],
    ranks: int,
    front_end: str,
    run_kernels: bool = False,
    sampled: bool = False,
) -> Counts:
    """A later step, with gradients at new addresses. Bytes are whole only if the kernels run.

    If it is `sampled`, it is one of those that update the scales.
    """
    counts, launch = Counts(), TritonKernels._launch
    group = Echo(ranks, front_end == "ddp", counts)
    step = _stepper(compression, shapes, group, front_end, _FIRST_STEP + 2 * sampled)

    def counted_launch(*arguments: Any) -> None:
        counts["launches"] += 1
        if run_kernels:
            launch(*arguments)

    def note(kind: str, program: int, addresses: np.ndarray, width: int) -> None:
        counts["bytes"] += len(np.unique(addresses)) * width

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(TritonKernels, "_launch", counted_launch))
        if not run_kernels:  # Then nothing writes the flags that say that the means are finite.
            stack.enter_context(mock.patch.object(TritonKernels, "_flags", lambda *_: (True, [])))
        draw = torch.randn if run_kernels else torch.empty
        for _ in range(2):
            step(earlier := list(map(draw, shapes)))
        gradients = list(map(draw, shapes))
        del earlier
        counts.clear()
        with counts.taken(), accesses(note):
            step(gradients)
    return counts


def time_step(
    compression: Compressor, shapes: Sequence[Sequence[int]], ranks: int, front_end: str
) -> float:
    """The mean seconds of a step whose launches and messages return at once, in the median run.

    Nothing touches the gradients or the state, so the system gives them no memory. Horovod's
    gradients move in every step, while DDP's stay in its buckets.
    """

    def untouched(kernels: TorchKernels, size: int, dtype: str = "float32") -> torch.Tensor:
        return torch.from_numpy(np.zeros(size, dtype))

    idle = {"_launch": lambda *_: None, "_flags": lambda *_: (True, []), "zeros": untouched}
    with mock.patch.multiple(TritonKernels, **idle):
        group = InstantEcho(ranks, front_end == "ddp", Counts())
        step, seconds = _stepper(compression, shapes, group, front_end), []
        places = [list(map(torch.empty, shapes)) for _ in range(1 if front_end == "ddp" else 2)]
        for number in range(_TIMED_RUNS * _RUN_STEPS):
            started = time.perf_counter()
            step(places[number % len(places)])
            seconds.append(time.perf_counter() - started)
    return statistics.median(np.reshape(seconds, (-1, _RUN_STEPS)).mean(1))


def billion_shapes() -> list[tuple[int, ...]]:
    """A transformer of 20 layers of width 2048, which has 1.007B weights in 240 tensors."""
    matrices = [(2048, 8192), (8192, 2048), (2048, 2048), (6144, 2048)]
    layer = [shape for matrix in matrices for shape in (matrix[:1], matrix)] + [(2048,)] * 4
    return layer * 20


def gpt2_shapes() -> list[torch.Size]:
    with torch.device("meta"):
        return [weight.shape for weight in gpt2()[0].parameters()][::-1]


def main() -> None:
    rows = [("GPT-2", "ranks", "operations", "launches", "messages", "waits", "bytes / gradients")]
    for front_end in _FRONT_ENDS:
        for ranks in (2, 16):
            step = count_step(OneBit(ef=True), gpt2_shapes(), ranks, front_end)
            # The interpreter is too slow for GPT-2, so the bytes are those of one matrix.
            with mock.patch.object(arenas, "_FEW_VALUES", 0):
                moved = count_step(OneBit(ef=True), [(256, 256)], ranks, front_end, True)["bytes"]
            figures = ranks, step.operations, step["launches"], step["messages"], step["waits"]
            rows.append((front_end, *map(str, figures), f"{moved / 4 / 256**2:.1f}"))
    print(format_table(rows))
    times = [("1B weights", "ranks", "Python ms", "with buckets of 16 MiB")]
    for front_end in _FRONT_ENDS:
        for ranks in (2, 16):
            both = (OneBit(bucket_bytes=size) for size in ("auto", DEFAULT_BUCKET_BYTES))
            seconds = [time_step(each, billion_shapes(), ranks, front_end) for each in both]
            times.append((front_end, str(ranks), *(f"{1e3 * own:.1f}" for own in seconds)))
    print(f"\n{format_table(times)}")


if __name__ == "__main__":
    main()
