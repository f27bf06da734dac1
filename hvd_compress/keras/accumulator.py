"""`backward_passes_per_step`: gradients are summed locally, and exchanged on the last pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..tensorflow.keys import underlying


class Accumulator:
    def __init__(self, passes: int, average: bool) -> None:
        self._passes, self._average = passes, average
        with tf.init_scope():
            self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._sums: dict[Any, tf.Variable] = {}

    def add(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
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
                self._sums[reference] = tf.Variable(
                    tf.zeros(like.shape, like.dtype), trainable=False
                )
        return self._sums[reference]
