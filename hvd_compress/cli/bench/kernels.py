"""Each codec on each back end, beside the one pass over memory that no codec can beat."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...codecs import Context, PowerSGDCodec
from ...compressors import Compressor
from ...kernels import Array, Kernels, Native, default_threads, instruction_sets
from ...options import DEFAULT_BUCKET_BYTES
from ...torch.kernels import TorchKernels
from . import methods

_SECONDS, _MOST_REPEATS = 0.4, 200
_PIECE = DEFAULT_BUCKET_BYTES // 4


def measure(chosen: Sequence[str], sizes: Sequence[int]) -> list[dict[str, Any]]:
    rows = []
    for size in sizes:
        x, residual, out = (Native().zeros(size) for _ in range(3))
        np.random.default_rng(0).standard_normal(out=x, dtype=np.float32)
        for threads, method in itertools.product(sorted({1, default_threads()}), chosen):
            print(f"{size} values, {threads} threads: {method}", flush=True)
            torch.set_num_threads(threads)
            compression = methods.compressor(method)
            back_ends: dict[str, Kernels] = {i: Native(threads, i) for i in instruction_sets()}
            if compression.codec.on_device:
                back_ends["torch"] = TorchKernels(torch.device("cpu"))
            peer, limit = _memory_limit(compression, x, out)
            for name, kernels in back_ends.items():
                residual[:] = 0
                arrays = [kernels.adopt(array) for array in (x, residual, out)]
                limit_seconds, encode, decode = _medians(
                    limit, *_passes(compression, kernels, *arrays)
                )
                row = {"method": method, "size": size, "threads": threads, "back_end": name}
                row.update(encode_seconds=encode, decode_seconds=decode)
                rows.append({**row, "limit": peer, "limit_seconds": limit_seconds})
    return rows


def _memory_limit(
    compression: Compressor, x: np.ndarray, spare: np.ndarray
) -> tuple[str, Callable[[], Any]]:
    source, target = torch.from_numpy(x), torch.from_numpy(spare)
    if compression.codec.name in ("fp16", "bf16"):
        half = target.view(getattr(torch, compression.codec.wire_dtype))[: len(x)]
        return "copy_", lambda: half.copy_(source)
    return "add_", lambda: target.add_(source)


def _passes(
    compression: Compressor, kernels: Kernels, x: Array, residual: Array, out: Array
) -> tuple[Callable[[], None], Callable[[], None]]:
    """Encoding, with feedback if that is on, and decoding, in the pieces that the engine makes."""
    codec, fed = compression.codec, compression.get_config()["ef"]
    buckets = []
    for offset in range(0, len(x), _PIECE):
        span = slice(offset, offset + _PIECE)
        ctx = Context("x", offset, None if isinstance(codec, PowerSGDCodec) else (len(x),))
        bucket = codec._bucket_of(kernels, x[span], ctx)
        bucket.table.tensors.release = codec._release
        bucket.table.tensors.bind("mean", [0], [out[span]])
        if fed:
            bucket.table.tensors.bind("residual", [0], [residual[span]])
        buckets.append((bucket, kernels.zeros(bucket.table.payload_bytes, "uint8")))

    def encode() -> None:
        for bucket, payload in buckets:
            bucket.table.tensors.step += 1
            codec.encode_bucket(bucket, payload)

    def decode() -> None:
        for bucket, payload in buckets:
            codec.decode_bucket(bucket, payload[None])

    return encode, decode


def _medians(*functions: Callable[[], Any]) -> list[float]:
    """The functions take turns, at least once, until the time is used."""
    times: list[list[float]] = [[] for _ in functions]
    while sum(map(sum, times)) < _SECONDS and len(times[0]) < _MOST_REPEATS:
        for function, own in zip(functions, times):
            started = time.perf_counter()
            function()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]
