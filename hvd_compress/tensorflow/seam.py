"""The seam in `horovod.tensorflow`: tapes, and the optimizers of `tf.compat.v1.train`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from .. import seams
from ..compressors import compressor_of, is_ours
from ..policies import rules
from .exchange import GradientExchange
from .keys import underlying

_SETTINGS = "compression sparse_as_dense op groups process_set"


def install(module: ModuleType) -> None:
    # That brings the seam in Keras, whose optimizers scale and clip for a tape too.
    importlib.import_module("horovod._keras")
    Tape = hvd._DistributedGradientTape

    @seams.wrap(hvd, "_make_allreduce_grads_fn", _SETTINGS)
    def make_function(original: seams.Original, *args: object, **kwargs: object) -> Any:
        given = seams.arguments(original, *args, **kwargs)
        if not is_ours(given["compression"]):
            return original(*args, **kwargs)
        exchange = _make_exchange(given, "a tf.compat.v1 optimizer")
        return lambda grads, vars, use_generic_names=False: exchange.reduce(grads, vars)

    # Elastic state calls `broadcast_variables`, which crashes on Keras 3's variables.
    @seams.wrap(hvd.functions, "_make_broadcast_group_fn", "")
    def make_broadcast(original: seams.Original) -> Any:
        return lambda variables, *args: original()(list(map(underlying, variables)), *args)

    @seams.wrap(Tape, "__init__", f"{_SETTINGS} scale_local_gradients")
    def initialise(original: seams.Original, *args: object, **kwargs: object) -> None:
        given = seams.arguments(original, *args, **kwargs)
        if is_ours(given["compression"]):
            local = given["scale_local_gradients"]
            exchange = _make_exchange(given, "a tape", scale_local_gradients=local, tape=True)
            given["self"]._hvd_compress = exchange
            given.update(compression=hvd.Compression.none, groups=None)
        original(**given)

    # Horovod's own methods call `ref()`, which Keras 3's variables lack.
    @seams.wrap(Tape, "register_local_source", "source")
    def register_local_source(original: seams.Original, tape: Any, source: Any) -> None:
        exchange = _exchange(tape)
        exchange.keep_local(source) if exchange else original(tape, source)

    @seams.wrap(Tape, "gradient", "target sources output_gradients use_generic_names")
    def gradient(original: seams.Original, tape: Any, *args: object, **kwargs: object) -> Any:
        method: seams.Original = _gradient if _exchange(tape) else original
        return method(tape, *args, **kwargs)

    @seams.wrap(Tape, "get_local_and_global_gradients", "target sources")
    def split_gradients(
        original: seams.Original, tape: Any, *args: object, **kwargs: object
    ) -> Any:
        exchange = _exchange(tape)
        if not exchange:
            return original(tape, *args, **kwargs)
        sources = seams.arguments(original, tape, *args, **kwargs)["sources"]
        pairs = list(zip(sources, tape.gradient(*args, **kwargs)))
        return tuple(
            [p for p in pairs if exchange.is_local(p[0]) == local] for local in (True, False)
        )


def _make_exchange(given: Mapping[str, Any], route: str, **more: Any) -> GradientExchange:
    process_set = given["process_set"]
    group = "tensorflow", process_set.process_set_id
    compression = compressor_of(given["compression"], group)
    fix = "use ef=True, or hvd.DistributedOptimizer on a Keras optimizer"
    rules.require_rate(compression._runtime.options, route, fix)
    return GradientExchange(compression, process_set, given["op"], given["sparse_as_dense"], **more)


def _exchange(tape: Any) -> GradientExchange | None:
    return vars(tape).get("_hvd_compress")


def _gradient(
    tape: Any,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    use_generic_names: bool = False,
    unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
) -> Any:
    flat = tf.nest.flatten(sources)
    local = super(type(tape), tape).gradient(target, flat, output_gradients, unconnected_gradients)
    # Keras's seam has noted the scale on a loss that a LossScaleOptimizer has scaled.
    scale = getattr(target, "_hvd_compress_scale", 0.0)
    return tf.nest.pack_sequence_as(sources, tape._hvd_compress.reduce(local, flat, scale))
