"""Where each generation of Keras's optimizers takes the gain: after clipping and weight decay."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from .. import seams
from ..policies import noise
from ..tensorflow import gains
from .distribution import Optimizer, is_adaptive, is_keras_3

_GAIN = "_hvd_compress_gain"


def install(keras: Any) -> None:
    base = keras.optimizers.Optimizer
    if is_keras_3(base):
        seams.wrap(base, "_backend_update_step", "grads trainable_variables learning_rate")(_update)
        return
    seams.wrap(base, "_internal_apply_gradients", "grads_and_vars")(_internal_apply)
    seams.wrap(keras.optimizers.legacy.Optimizer, "_prepare", "var_list")(_prepare)
    seams.wrap(keras.optimizers.legacy.Optimizer, "_transform_gradients", "grads_and_vars")(_last)


def _gain(optimizer: Optimizer, variables: Iterable[Any]) -> tf.Tensor | None:
    gain = gains.take(variables)
    return gain if is_adaptive(optimizer) and not noise.normalises(optimizer) else None


def _update(
    original: seams.Original,
    optimizer: Optimizer,
    grads: Any,
    trainable_variables: Any,
    learning_rate: Any,
) -> Any:
    if (gain := _gain(optimizer, trainable_variables)) is not None:
        grads, learning_rate = gains.divided(grads, gain), gains.multiplied(learning_rate, gain)
    return original(optimizer, grads, trainable_variables, learning_rate)


def _internal_apply(original: seams.Original, optimizer: Optimizer, grads_and_vars: Any) -> Any:
    """Keras 2's updates may be compiled, so they must find the rate in its own variable."""
    if (gain := _gain(optimizer, [pair[1] for pair in grads_and_vars])) is None:
        return original(optimizer, grads_and_vars)
    rate, own = optimizer.learning_rate, optimizer.learning_rate.read_value()
    rate.assign(gains.multiplied(own, gain))
    try:
        return original(optimizer, gains.divided_pairs(grads_and_vars, gain))
    finally:
        rate.assign(own)


def _prepare(original: seams.Original, optimizer: Optimizer, var_list: Any) -> Any:
    """A legacy optimizer works out its rates first, and then transforms its gradients."""
    if (gain := _gain(optimizer, var_list)) is None:
        return original(optimizer, var_list)
    optimizer.__dict__[_GAIN], own = gain, optimizer._decayed_lr
    with gains.standing_in(optimizer, "_decayed_lr", lambda t: gains.multiplied(own(t), gain)):
        return original(optimizer, var_list)


def _last(original: seams.Original, optimizer: Optimizer, grads_and_vars: Any) -> Any:
    gain, pairs = optimizer.__dict__.pop(_GAIN, None), original(optimizer, grads_and_vars)
    return pairs if gain is None else gains.divided_pairs(pairs, gain)
