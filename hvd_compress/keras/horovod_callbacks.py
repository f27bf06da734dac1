"""The seam in Horovod's own callbacks, which were written for a Keras that is gone."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod._keras import callbacks

from .. import seams
from ..tensorflow.keys import underlying
from .broadcast import broadcast, shared_variables
from .distribution import Optimizer, inner_of, is_keras_3
from .optimizer import distribution_of

_TRAINS_ALONE = (
    "on Keras 3, Horovod's own Compression reduces nothing, so each rank trains alone. Give "
    "hvd.DistributedOptimizer a compressor such as OneBit(), or for dense gradients "
    "hvd_compress.tensorflow.Compression.none."
)
_BACKEND = SimpleNamespace(
    get_value=lambda variable: tf.convert_to_tensor(variable).numpy(),
    set_value=lambda variable, value: variable.assign(value),
    constant=lambda value, name: tf.cast(value, tf.float32),
)


def install() -> None:
    broadcasting = callbacks.BroadcastGlobalVariablesCallbackImpl
    scheduling = callbacks.LearningRateScheduleCallbackImpl
    seams.wrap(broadcasting, "register_local_var", "var")(_register_local_var)
    seams.wrap(broadcasting, "on_batch_end", "batch logs")(_broadcast_once)
    seams.wrap(scheduling, "_adjust_learning_rate", "epoch")(_adjust_learning_rate)
    for kind in (callbacks.MetricAverageCallbackImpl, scheduling):
        kind.backend = property(_backend, lambda self, given: vars(self).update(backend=given))
    if not hasattr(base := tf.keras.optimizers.Optimizer, "lr"):
        base.lr = property(lambda optimizer: optimizer.learning_rate)


def _backend(callback: object) -> Any:
    """Horovod passes `keras.backend`, but Keras 3 has dropped the functions that it calls."""
    given = vars(callback)["backend"]
    return given if hasattr(given, "get_value") else _BACKEND


def _register_local_var(original: seams.Original, callback: object, var: tf.Variable) -> None:
    original(callback, underlying(var))


def _broadcast_once(
    original: seams.Original, callback: Any, batch: int, logs: object = None
) -> None:
    optimizer = callback.model.optimizer
    if callback.broadcast_done or not (is_keras_3(optimizer) or distribution_of(optimizer)):
        original(callback, batch, logs)
        return
    if hasattr(inner_of(optimizer), "_allreduce_grads") and hvd.size() > 1:
        raise RuntimeError(_TRAINS_ALONE)
    local = {id(reference.deref()) for reference in callback._local_vars}
    variables = [v for v in shared_variables(callback.model) if id(underlying(v)) not in local]
    with tf.device(callback.device):
        broadcast(variables, hvd.global_process_set, callback.root_rank)
    callback.broadcast_done = True


def _adjust_learning_rate(original: seams.Original, callback: Any, epoch: float) -> None:
    """Horovod corrects the momentum for one step, but that is now a constant in the graph.

    Keras's velocities hold the rate, so scaling them instead has the same effect.
    """
    optimizer, corrects = inner_of(callback.model.optimizer), callback.momentum_correction
    if not isinstance(getattr(optimizer, "momentum", None), (int, float)):
        original(callback, epoch)
        return
    before, callback.momentum_correction = _rate(optimizer), False
    try:
        original(callback, epoch)
    finally:
        callback.momentum_correction = corrects
    if corrects and optimizer.momentum and before not in (0, now := _rate(optimizer)):
        for name in ("momentums", "_momentums"):  # These are SGD's and RMSprop's.
            for velocity in getattr(optimizer, name, ()):
                velocity.assign(velocity * (now / before))


def _rate(optimizer: Optimizer) -> float:
    return float(tf.convert_to_tensor(optimizer.learning_rate))
