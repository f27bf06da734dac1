"""Steps of Keras's `fit` under each method that it has, on the ranks of this job."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from horovod import tensorflow as collectives

from ...kernels import default_threads
from ..errors import CommandError
from . import methods
from .turns import Contender, take_turns

_STOCK = {methods.DENSE: hvd.Compression.none, "hvd-fp16": hvd.Compression.fp16}
_BATCH = 32


def measure(job: Mapping[str, Any]) -> list[dict[str, Any]]:
    hvd.init()
    threads = default_threads(hvd.local_size())
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    gpus = [] if job["device"] == "cpu" else tf.config.list_physical_devices("GPU")
    if job["device"] == "cuda" and len(gpus) < hvd.local_size():
        raise CommandError(f"--device cuda needs a GPU for each of {hvd.local_size()} local ranks")
    tf.config.set_visible_devices(gpus[hvd.local_rank() :][:1], "GPU")
    keras_3 = hasattr(tf.keras, "ops")
    usable = [
        m for m in job["methods"] if not (methods.is_distributed(m) or (keras_3 and m in _STOCK))
    ]
    if keras_3 and hvd.rank() == 0 and set(job["methods"]) & set(_STOCK):
        print("Stock Horovod reduces nothing on Keras 3. To time it, set TF_USE_LEGACY_KERAS=1.")
    rows = []
    for name in job["models"]:
        contenders = {method: _contender(method, *methods.STACKS[name]) for method in usable}
        rows += take_turns(collectives, job, name, contenders)
    return rows


def _contender(method: str, depth: int, width: int) -> Contender:
    keras, layers = tf.keras, tf.keras.layers
    parts = [p for _ in range(depth) for p in (layers.Dense(width), layers.LayerNormalization())]
    model = keras.Sequential([keras.Input((width,)), *parts])
    optimizer = keras.optimizers.SGD(1e-6)
    compression = None if method in methods.PEERS else methods.compressor(method)
    if method != methods.ALONE:
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression or _STOCK[method])
    model.compile(optimizer, "mse", jit_compile=False)
    x, y = np.random.default_rng(hvd.rank()).standard_normal((2, _BATCH, width), np.float32)
    data = tf.data.Dataset.from_tensors((x, y))

    def train(steps: int) -> list[float]:
        marks = [time.perf_counter()]

        def mark(batch: int, logs: Any) -> None:
            marks.append(time.perf_counter())

        clock = keras.callbacks.LambdaCallback(on_batch_end=mark)
        model.fit(data.repeat(steps), verbose=0, shuffle=False, callbacks=[clock])
        return list(np.diff(marks))

    return Contender(train, compression)
