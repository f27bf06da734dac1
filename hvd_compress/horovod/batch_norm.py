"""The seam that gives Horovod's `SyncBatchNormalization` the methods that Keras 3 calls."""

from __future__ import annotations

from types import ModuleType

import horovod.tensorflow as hvd
import tensorflow as tf


def install(module: ModuleType) -> None:
    layer, plain = module.SyncBatchNormalization, tf.keras.layers.BatchNormalization
    if not hasattr(tf.keras, "ops"):  # Keras 2 runs it as it is.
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
