"""Accumulation: gradients are summed locally, and exchanged on the last pass of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..tensorflow.gradients import Gradient
from ..tensorflow.keys import underlying


class Accumulator:
    """For Horovod's `backward_passes_per_step`."""

    def __init__(self, passes: int, average: bool) -> None:
        self._passes, self._average = passes, average
        with tf.init_scope():
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._sums: dict[Any, tf.Variable] = {}

    def add(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[tf.Variable],
        apply: Callable[[list[Gradient]], object],
        skip: Callable[[], object],
    ) -> None:
        """Call `apply` with the sums if this pass is the last of a step, else `skip`."""
        references = [underlying(variable).ref() for variable in variables]
        for reference, gradient in zip(references, gradients):
            if gradient is not None:
                self._sum(reference).assign_add(tf.convert_to_tensor(gradient), read_value=False)
        sums = [self._sums.get(reference) for reference in references]
        divisor = self._passes if self._average else 1

        def last_pass() -> None:
            apply([None if total is None else total / divisor for total in sums])
            self.reset()

        def other_pass() -> None:
            skip()

        tf.cond(self._count.assign_add(1) >= self._passes, last_pass, other_pass)

    def reset(self) -> None:
        for variable in (self._count, *self._sums.values()):
            variable.assign(tf.zeros_like(variable), read_value=False)

    def _sum(self, reference: Any) -> tf.Variable:
        if reference not in self._sums:
            like = reference.deref()
            with tf.init_scope():
                zeros = tf.zeros(like.shape, like.dtype)
                self._sums[reference] = tf.Variable(zeros, trainable=False)
        return self._sums[reference]


def passes_so_far(optimizer: Any) -> tf.Variable:
    """From Keras 3.5 on, `iterations` counts whole steps and is not the variable itself."""
    counter = getattr(optimizer, "_iterations", None)
    return optimizer.iterations if counter is None else counter


def accumulate_in_keras(
    optimizer: Any,
    gradients: Sequence[Gradient],
    variables: Sequence[tf.Variable],
    loss_scale: float | tf.Tensor,
    reduce: Callable[[list[Gradient]], list[Gradient]],
    apply: Callable[[list[Gradient]], object],
    used: set[int],
) -> None:
    """For Keras 3's `gradient_accumulation_steps`, whose own variables hold the local sums.

    Keras is shown zeros until the last pass, and then the mean of the whole sum. So a loss scale
    sees the same values on every rank. A `loss_scale` of 0 stands for none. `used` keeps the places
    of the variables that have had a gradient, whose sums count even if the last pass gives none.
    """
    steps = optimizer.gradient_accumulation_steps
    places = list(map(optimizer._get_variable_index, variables))
    sums = [optimizer._accumulated_gradients[place] for place in places]
    own = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
    used.update(place for place, g in zip(places, own) if g is not None)
    scale = tf.convert_to_tensor(loss_scale, tf.float32)
    scale = tf.where(scale > 0, scale, 1.0)

    def last_pass() -> None:
        totals: list[Gradient] = []
        for place, total, g in zip(places, sums, own):
            if g is None and place in used:
                g = tf.zeros_like(total)
            totals.append(None if g is None else (total * tf.cast(scale, g.dtype) + g) / steps)
            total.assign(tf.zeros_like(total))
        apply([None if mean is None else mean * steps for mean in reduce(totals)])

    def other_pass() -> None:
        for total, g in zip(sums, own):
            if g is not None:
                total.assign_add(g / tf.cast(scale, g.dtype))
        apply([None if g is None else tf.zeros_like(g) for g in own])

    tf.cond(tf.equal((passes_so_far(optimizer) + 1) % steps, 0), last_pass, other_pass)
