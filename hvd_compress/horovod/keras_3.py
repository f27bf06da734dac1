"""The seams in those of Horovod's classes that cannot even be made on Keras 3."""

from __future__ import annotations

import sys
from types import ModuleType

import horovod.tensorflow as hvd
import tensorflow as tf

from .. import seams


def mend_batch_normalization(module: ModuleType) -> None:
    layer, plain = module.SyncBatchNormalization, tf.keras.layers.BatchNormalization
    if not hasattr(tf.keras, "ops"):
        return

    def initialise(
        self: tf.keras.layers.Layer, fused: bool | None = False, **kwargs: object
    ) -> None:
        if fused in (True, None):
            raise ValueError("SyncBatchNormalization does not support fused=True.")
        plain.__init__(self, **kwargs)
        self.supports_jit = False

    def moments(
        self: tf.keras.layers.Layer, inputs: tf.Tensor, mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each rank counts by its number of values, which a mask or a last batch may lower."""
        mean, variance = plain._moments(self, inputs, mask)
        values = tf.size(inputs) // tf.size(mean) if mask is None else tf.math.count_nonzero(mask)
        own = tf.cast(values, mean.dtype) * tf.stack([mean, variance + mean**2, tf.ones_like(mean)])
        total, squares, count = tf.unstack(hvd.allreduce(own, op=hvd.Sum), 3)
        mean, square = tf.math.divide_no_nan(total, count), tf.math.divide_no_nan(squares, count)
        return mean, tf.maximum(square - mean**2, 0)

    layer.__init__, layer._moments = initialise, moments
    del layer.call
    tf.keras.utils.register_keras_serializable("horovod")(layer)


def mend_callbacks(module: ModuleType) -> None:
    """Horovod has two modules of callbacks, each with constructors of its own."""
    if hasattr(module.keras, "ops"):
        broadcasting = module.BroadcastGlobalVariablesCallback
        seams.wrap(broadcasting, "__init__", "local_variables")(_take_local_variables)
        seams.wrap(module.BestModelCheckpoint, "__init__", "monitor")(_start_without_file)


def _take_local_variables(original: seams.Original, *args: object, **kwargs: object) -> None:
    given = seams.arguments(original, *args, **kwargs)
    if (local := given["local_variables"]) is not None:
        listed = [local] if hasattr(local, "assign") else local
        given["local_variables"] = [v.value if hasattr(v, "path") else v for v in listed]
    original(**given)


def _start_without_file(original: seams.Original, *args: object, **kwargs: object) -> None:
    """Its user sets `filepath` later, but Keras 3 checks the name's ending at once."""
    given = seams.arguments(original, *args, **kwargs)
    callback, checkpoint = given.pop("self"), sys.modules["keras"].callbacks.ModelCheckpoint
    ending = ".weights.h5" if given.get("save_weights_only") else ".keras"
    checkpoint.__init__(callback, ending, save_best_only=True, **given)
    callback.filepath = None
