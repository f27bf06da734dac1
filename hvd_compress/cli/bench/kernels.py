"""Each codec on each back end, beside the one pass over memory that no codec can beat."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...codecs import Bucket, Context, PowerSGDCodec, bucket_of
from ...codecs.kernel import KernelCodec
from ...compressors import Compressor, from_config
from ...config.options import DEFAULT_BUCKET_BYTES
from ...exchange import Exchange, StepContext
from ...kernels import (
    SCALES_PADDING,
    Array,
    Kernels,
    Native,
    Table,
    default_threads,
    instruction_sets,
    marks_size,
)
from ...kernels.torch import TorchKernels
from ...plan.buckets import make_plan
from ...state import TensorSpec
from ...stats import break_even_gbit
from ...torch.back_ends import triton_kernels
from ...transport.group import Collective, Solo
from . import methods

_SECONDS, _MOST_REPEATS, _RUN = 0.4, 200, 4
_PIECE = DEFAULT_BUCKET_BYTES // 4
# A matrix of this side takes next to no time to code, and is still worth factoring.
_SIDE = 64
# Rotated codecs get a matrix of this width, which has scales for its rows as well as its columns.
_WIDTH = 768


class _Twins(Solo):
    """One of two ranks that send the same."""

    size, ordered = 2, True

    def start(self, collective: Collective) -> Any:
        data = collective.data
        if collective.kind != "allgather":
            return data
        return np.tile(data, 2) if isinstance(data, np.ndarray) else data.repeat(2)


def measure(chosen: Sequence[str], sizes: Sequence[int], device: str) -> list[dict[str, Any]]:
    if device == "cuda":
        back_ends = [TorchKernels(torch.device(device))]
        try:
            back_ends.insert(0, triton_kernels(torch.device(device)))
        except ImportError as error:
            print(error)
        usable = [method for method in chosen if methods.compressor(method).codec.on_device]
        return [row for n in sizes for k in back_ends for row in measure_on(k, usable, n)]
    rows = []
    for size in sizes:
        arrays = [torch.from_numpy(Native().zeros(size)) for _ in range(3)]
        np.random.default_rng(0).standard_normal(out=arrays[0].numpy(), dtype=np.float32)
        for threads, method in itertools.product(sorted({1, default_threads()}), chosen):
            print(f"{size} values, {threads} threads: {method}", flush=True)
            torch.set_num_threads(threads)
            on_host: dict[str, Kernels] = {i: Native(threads, i) for i in instruction_sets()}
            if methods.compressor(method).codec.on_device:
                on_host["torch"] = TorchKernels(torch.device("cpu"))
            for name, kernels in on_host.items():
                row = {"method": method, "size": size, "threads": threads, "back_end": name}
                rows.append({**row, **_time(method, kernels, _PIECE, *arrays)})
    return rows


def measure_on(kernels: TorchKernels, chosen: Sequence[str], size: int) -> list[dict[str, Any]]:
    """One launch takes all values where it can, so that the time is the device's."""
    x, residual, out = (torch.randn(size, device=kernels.device) for _ in range(3))
    rows = []
    for method in chosen:
        codec = methods.compressor(method).codec
        fused = isinstance(codec, KernelCodec) and kernels.measures(codec.traits.format)
        row = {"method": method, "size": size, "threads": 1, "back_end": kernels.name}
        rows.append({**row, **_time(method, kernels, size if fused else _PIECE, x, residual, out)})
    return rows


def _time(
    method: str,
    kernels: Kernels,
    piece: int,
    x: torch.Tensor,
    residual: torch.Tensor,
    out: torch.Tensor,
) -> dict[str, Any]:
    compression = methods.compressor(method)
    peer, limit = "add_", functools.partial(out.add_, x)
    if compression.codec.name in ("fp16", "bf16"):
        half = out.view(getattr(torch, compression.codec.wire_dtype))[: len(x)]
        peer, limit = "copy_", functools.partial(half.copy_, x)
    # A slow codec is timed only once, so every array is written first, to take its page faults.
    arrays = [kernels.adopt(array) for array in (x, residual.zero_(), out.zero_())]
    sent, *passes = _passes(compression, kernels, piece, *arrays)
    functions: list[Callable[[], Any]] = [limit, *passes, functools.partial(out.copy_, x)]
    functions.append(_bare_step(compression, kernels, len(x)))
    limit_seconds, encode, decode, copy, python = _medians(functions, x.device)
    return {
        "encode_seconds": encode,
        "decode_seconds": decode,
        "python_seconds": python,
        "limit": peer,
        "limit_seconds": limit_seconds,
        "copy_seconds": copy,
        "break_even_gbit": break_even_gbit(x.nbytes, sent, encode + decode + python),
    }


def _passes(
    compression: Compressor, kernels: Kernels, piece: int, x: Array, residual: Array, out: Array
) -> tuple[int, Callable[[], None], Callable[[], None]]:
    """The payloads' bytes, then encoding, with feedback if that is on, and decoding."""
    codec, fed = compression.codec, compression.get_config()["ef"]
    buckets = []
    for offset in range(0, len(x), piece):
        span = slice(offset, offset + piece)
        ctx = Context("x", offset, None if isinstance(codec, PowerSGDCodec) else (len(x),))
        bucket = bucket_of(codec, kernels, x[span], ctx)
        if codec.traits.format.rotate:
            bucket = _as_matrix(bucket)
        bucket.table.tensors.feedback_rate = codec.traits.feedback_rate
        bucket.table.tensors.bind("mean", [0], [out[span]])
        if fed:
            bucket.table.tensors.bind("residual", [0], [residual[span]])
        payload = kernels.zeros(bucket.table.payload_bytes, "uint8")
        payload[:] = 0
        buckets.append((bucket, payload))

    def encode() -> None:
        for bucket, payload in buckets:
            bucket.table.tensors.step += 1
            codec.encode_bucket(bucket, payload)

    def decode() -> None:
        for bucket, payload in buckets:
            codec.decode_bucket(bucket, payload[None])

    return sum(len(payload) for _, payload in buckets), encode, decode


def _as_matrix(bucket: Bucket) -> Bucket:
    tensors, pieces = bucket.table.tensors, bucket.table.pieces.copy()
    pieces["width"] = _WIDTH
    pieces["height"] = height = -(-tensors.sizes[0] // _WIDTH)
    pieces["length"] += marks_size(tensors.sizes[0], _WIDTH)
    ones = bucket.kernels.zeros(_WIDTH + height + SCALES_PADDING) + 1
    tensors.bind_scales([0], [ones], [ones])
    return bucket.with_table(Table(tensors, pieces))


def _bare_step(compression: Compressor, kernels: Kernels, size: int) -> Callable[[], None]:
    """A whole step with as many buckets as `size` values make, but with next to nothing in them."""
    runtime, on_device = compression._runtime, isinstance(kernels, TorchKernels)
    shapes = [(_SIDE, -(-min(_PIECE, size - at) // _SIDE)) for at in range(0, size, _PIECE)]
    specs = [TensorSpec(str(number), shape) for number, shape in enumerate(shapes)]
    order, place = range(len(specs)), (0, _Twins.size, [None] * len(specs), None, on_device)
    count = len(make_plan(specs, order, runtime.options, runtime.codec, *place).buckets)
    options = {"bucket_bytes": 4 * _SIDE**2, "min_bytes": 0, "warmup_steps": 0, "exclude": []}
    small = from_config({**compression.get_config(), **options})
    specs = [TensorSpec(str(number), (_SIDE, _SIDE)) for number in range(count)]
    exchange = Exchange(small._runtime, specs, _Twins(), kernels)
    gradients = [kernels.zeros(spec.size) + 1 for spec in specs]

    def step() -> None:
        work = exchange.start(StepContext(rates=[1.0] * count))
        for index, gradient in enumerate(gradients):
            work.add([index], [gradient])
        work.wait()
        work.commit()

    step()  # The first makes the plan.
    return step


def _medians(functions: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """The functions take turns, at least once, until the time is used."""
    seconds = _on_host
    if device.type == "cuda":
        seconds = _on_cuda
        for function in functions:  # This compiles the kernels.
            function()
    times: list[list[float]] = [[] for _ in functions]
    while sum(map(sum, times)) < _SECONDS and len(times[0]) < _MOST_REPEATS:
        for function, own in zip(functions, times):
            own.append(seconds(function))
    return [statistics.median(own) for own in times]


def _on_host(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def _on_cuda(function: Callable[[], Any]) -> float:
    """In a run of calls, each is launched while the one before it works."""
    started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()
    started.record()
    for _ in range(_RUN):
        function()
    ended.record()
    ended.synchronize()
    return float(started.elapsed_time(ended)) / 1000 / _RUN
