"""The three kinds of gradient that TensorFlow gives, and how one becomes another."""

from __future__ import annotations

from typing import Union

import tensorflow as tf

from ..state import TensorSpec

Gradient = Union[tf.Tensor, tf.IndexedSlices, None]

# Where ranks differ, all take the latest of these.
ABSENT, SPARSE, DENSE = "0", "1", "2"


def kind_of(gradient: Gradient) -> str:
    if gradient is None:
        return ABSENT
    return SPARSE if isinstance(gradient, tf.IndexedSlices) else DENSE


def conform(gradient: Gradient, spec: TensorSpec, kind: str) -> Gradient:
    """The same values as a gradient of at least this kind."""
    if kind <= kind_of(gradient):
        return gradient
    if gradient is not None:
        return tf.convert_to_tensor(gradient)
    if kind == DENSE:
        return tf.zeros(spec.shape, spec.dtype)
    rows = tf.zeros((0, *spec.shape[1:]), spec.dtype)
    return tf.IndexedSlices(rows, tf.zeros(0, tf.int32), tf.constant(spec.shape))


def sum_repeats(values: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.device("CPU"):  # A GPU adds in no fixed order, and ranks would drift apart.
        distinct, places = tf.unique(indices)
        return tf.math.unsorted_segment_sum(values, places, tf.size(distinct)), distinct


def divide(gradient: Gradient, number: int | tf.Tensor) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        values = divide(gradient.values, number)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / tf.cast(number, gradient.dtype)
