"""Gives an adaptive optimizer dense training's steps, though noise has raised its gradients.

It gets the gradients over the gain, and a learning rate times it, as in `torch/loops/gains.py`.
An optimizer need not know of the exchange, so the exchange leaves its gain with the weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from .. import seams
from ..seams import internals
from .gradients import Gradient, divide
from .keys import underlying


@dataclasses.dataclass
class _Record:
    #: It holds the gain of the exchanges whose first weight this is, whatever their compressor.
    carrier: tf.Variable | None = None
    #: The carrier of this weight's next update, and the graph that has set it.
    left: tuple[tf.Variable, Any] | None = None


#: By the id of a weight, for as long as that lives.
_records: dict[int, _Record] = {}


def leave(gain: tf.Tensor, weights: Sequence[Any], may_gain: bool) -> None:
    """Unless the compressor `may_gain`, only an earlier one's gain must be replaced."""
    variables = [weight for weight in weights if isinstance(weight, tf.Variable)]
    if not variables or not (may_gain or id(variables[0]) in _records):
        return
    if (first := _record(variables[0])).carrier is None:
        with tf.init_scope():
            first.carrier = tf.Variable(1.0, trainable=False, name="hvd_compress_gain")
    first.carrier.assign(gain)
    left = first.carrier, _graph()
    for variable in variables:
        _record(variable).left = left


def take(variables: Iterable[Any]) -> tf.Tensor | None:
    """For an update of these. What another graph has left stays, since that may run again."""
    found, here = None, _graph()
    for record in map(_records.get, map(id, map(underlying, variables))):
        if record and record.left:
            found, graph = record.left
            record.left = None if graph is here else record.left
    return None if found is None else found.read_value()


def divided(gradients: Sequence[Gradient], gain: tf.Tensor) -> list[Gradient]:
    return [divide(gradient, gain) for gradient in gradients]


def divided_pairs(pairs: Iterable[Any], gain: tf.Tensor) -> list[tuple[Gradient, Any]]:
    return [(divide(gradient, gain), variable) for gradient, variable in pairs]


def multiplied(rate: Any, gain: tf.Tensor) -> tf.Tensor:
    rate = tf.convert_to_tensor(rate() if callable(rate) else rate, dtype_hint=tf.float32)
    return rate * tf.cast(gain, rate.dtype)


@contextlib.contextmanager
def standing_in(owner: object, name: str, value: Any) -> Iterator[None]:
    """Keras would track what is assigned to an optimizer, and so this goes around that."""
    members = vars(owner)
    before = {name: members[name]} if name in members else {}
    members[name] = value
    try:
        yield
    finally:
        del members[name]
        members.update(before)


@functools.cache
def install() -> None:
    """For the adaptive optimizers of `tf.compat.v1.train`."""
    internals.check("tensorflow", "tensorflow")
    for name in ("Adam", "Adadelta", "Adagrad", "RMSProp"):
        kind = getattr(tf.compat.v1.train, f"{name}Optimizer")
        seams.wrap(kind, "apply_gradients", "grads_and_vars")(_apply_gradients)


def _apply_gradients(
    original: seams.Original, optimizer: Any, grads_and_vars: Any, *args: object, **kwargs: object
) -> Any:
    pairs = list(grads_and_vars)
    if (gain := take(pair[1] for pair in pairs)) is None:
        return original(optimizer, pairs, *args, **kwargs)
    pairs = divided_pairs(pairs, gain)
    name = "_lr" if hasattr(optimizer, "_lr") else "_learning_rate"
    with standing_in(optimizer, name, multiplied(getattr(optimizer, name), gain)):
        return original(optimizer, pairs, *args, **kwargs)


def _graph() -> Any:
    """A weak reference to the function that is being traced, or None."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return weakref.ref(graph)


def _record(variable: tf.Variable) -> _Record:
    if id(variable) not in _records:
        _records[id(variable)] = _Record()
        weakref.finalize(variable, _records.pop, id(variable))
    return _records[id(variable)]
