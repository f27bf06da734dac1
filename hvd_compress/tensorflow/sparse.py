"""The mean of a sparse gradient, which has the rows that any rank has touched."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ..codecs import Rows, codec_for_rows
from ..exchange import Runtime
from ..plan.exact import exact_reasons
from ..state import TensorSpec
from ..stats import BYPASSED, TensorStats
from ..transport.horovod_tensorflow import HorovodGroup, share
from .gradients import sum_repeats


def gather_sum(
    runtime: Runtime,
    group: HorovodGroup,
    spec: TensorSpec,
    gradient: tuple[tf.Tensor, tf.Tensor],
) -> tuple[np.ndarray, np.ndarray]:
    """The sum over the ranks of these float32 values and their indices."""
    state = runtime.store.tensors[spec.key]  # It has no arrays, and only counts the steps.
    step, state.step, state.mark = state.step, state.step + 1, ""
    state.rank, state.ranks = group.rank, group.size
    options, (values, indices) = runtime.options, map(share, sum_repeats(*gradient))
    (exact,) = exact_reasons([spec], options, runtime.codec)
    exact = "warm-up" if step < options.warmup_steps else exact
    codec = codec_for_rows(runtime.codec) if group.size > 1 else None
    rows = Rows(codec, spec.key, spec.shape)
    message, coded = rows.pack(values, indices, group.rank, None if exact else step)
    method = f"{codec!r}, rows" if codec and coded else f"exact: {exact}" if exact else BYPASSED
    sent = TensorStats(method, values.nbytes + indices.nbytes, len(message))
    runtime.count_sparse(spec.key, sent, group.rank, group.size)
    everyones, numbers = zip(*rows.unpack(share(group.allgather(message))))
    if coded:
        runtime.ledger.errors[spec.key] = _squares(everyones[group.rank].ravel(), values.ravel())
    total, indices = sum_repeats(np.concatenate(everyones), np.concatenate(numbers))
    return total.numpy().reshape(len(indices), *spec.shape[1:]), indices.numpy()


def _squares(sent: np.ndarray, offered: np.ndarray) -> tuple[float, float]:
    error, size = (np.einsum("i,i", x, x, dtype=float) for x in (sent - offered, offered))
    return error, size
