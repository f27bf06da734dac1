"""In what portions and order a graph hands its gradients to the exchange."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from ..seams import internals
from ..state import TensorSpec


def portions(specs: Sequence[TensorSpec], positions: Sequence[int], values: int) -> list[list[int]]:
    """Runs of positions with at least that many values, but for the last. There is always one."""
    runs: list[list[int]] = [[]]
    count = 0
    for position in positions:
        if count >= values:
            runs.append([])
            count = 0
        runs[-1].append(position)
        count += specs[position].size
    return runs


def compute_after(operation: tf.Operation | None, gradients: Sequence[tf.Tensor]) -> None:
    """If one thread runs the whole graph, have it compute these gradients after `operation`.

    That thread takes the latest operation that became ready. So it would come to the last layer's
    gradients last, and nothing would be sent until the backward pass had ended.
    """
    one_thread = tf.config.threading.get_inter_op_parallelism_threads() == 1
    if operation is None or not one_thread or tf.config.list_logical_devices("GPU"):
        return
    internals.check("graph order", "tensorflow")
    for source in (gradient.op for gradient in gradients):
        # What nothing else waits for can be put off without making a cycle.
        awaited = source._control_outputs or any(output.consumers() for output in source.outputs)
        movable = source.graph is operation.graph and not source.op_def.is_stateful
        if movable and source.inputs and not awaited:
            source._add_control_input(operation)
