"""Makes the weights that the ranks share, and their optimizers' state, equal on all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from ..tensorflow.keys import underlying
from .distribution import Optimizer, inner_of
from .optimizer import distribution_of

_NOT_SLOTS = ("_variables", "_self_unconditional_checkpoint_dependencies")
_CARRIED = (tf.float16, tf.float32, tf.float64, tf.uint8, tf.int8, tf.int32, tf.int64)


def optimizers_of(model: tf.keras.Model) -> list[Optimizer]:
    """The model's own optimizer, and any distributed ones that its `train_step` may use."""
    held = [item for value in vars(model).values() for item in _items_of(value)]
    found = [model.optimizer, *filter(distribution_of, held)]
    return list({id(optimizer): optimizer for optimizer in found if optimizer is not None}.values())


def weights_of(model: tf.keras.Model) -> list[tf.Variable]:
    with contextlib.suppress(ValueError):  # Keras 2 refuses while a `build` has not run.
        return model.weights
    return []


def shared_variables(model: tf.keras.Model) -> list[tf.Variable]:
    """All that exist so far, but for the local variables and what belongs to them."""
    optimizers, weights = optimizers_of(model), weights_of(model)
    local = {id(underlying(variable)) for variable in _local_variables(model, optimizers)}
    variables = [*weights, *(variable for o in optimizers for variable in _state_of(o))]
    return [variable for variable in variables if id(underlying(variable)) not in local]


def broadcast(variables: Sequence[tf.Variable], process_set: hvd.ProcessSet, root: int) -> None:
    where = {"process_set": process_set}
    for variable in variables:
        if hasattr(variable, "get_tensors"):  # Keras 2 lists a lookup table among the weights.
            own = [tensor.numpy() for tensor in variable.get_tensors()]
            first = hvd.broadcast_object(own, root, **where)
            if not all(map(np.array_equal, own, first)):
                variable.set_weights(first)
        elif (value := tf.convert_to_tensor(variable)).dtype in _CARRIED:
            variable.assign(hvd.broadcast(value, root, **where))
        else:
            variable.assign(hvd.broadcast_object(value.numpy(), root, **where))


def _items_of(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def _state_of(optimizer: Optimizer) -> list[tf.Variable]:
    """Its variables, with the learning rate, which Keras 2 does not count among them."""
    own = optimizer.variables
    rate = getattr(optimizer, "learning_rate", None)
    return [*(own() if callable(own) else own), *[rate] * isinstance(rate, tf.Variable)]


def _local_variables(
    model: tf.keras.Model, optimizers: Sequence[Optimizer]
) -> Iterator[tf.Variable]:
    """Those that were registered, their slots, and the other weights of wholly local layers.

    The gradients that Keras 3 has summed so far are each rank's own as well.
    """
    for optimizer in optimizers:
        if not (distribution := distribution_of(optimizer)):
            continue
        yield from getattr(inner_of(optimizer), "_accumulated_gradients", ())
        if not distribution.local:
            continue
        is_local = distribution.exchange.is_local
        for variable in distribution.local:
            yield variable
            yield from _slots(inner_of(optimizer), variable)
        for layer in model._flatten_layers(include_self=False):
            trained = layer.trainable_weights if layer.built else []
            if trained and all(map(is_local, trained)):
                yield from layer.weights


def _slots(optimizer: Optimizer, variable: tf.Variable) -> list[tf.Variable]:
    if hasattr(optimizer, "get_slot"):  # Keras 2's legacy optimizers
        with contextlib.suppress(KeyError):
            return [optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()]
        return []
    # The others keep a list for each kind of slot, in the order of their weights.
    indices = getattr(optimizer, "_trainable_variables_indices", None)
    indices = indices or getattr(optimizer, "_index_dict", {})
    if (index := indices.get(optimizer._var_key(variable))) is None:
        return []
    return [
        slots[index]
        for name, slots in vars(optimizer).items()
        if isinstance(slots, list) and len(slots) == len(indices) and name not in _NOT_SLOTS
    ]
