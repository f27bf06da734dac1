"""Reduces a list of gradients, eagerly or as part of a graph."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from tensorflow.python.eager import record

from ..codecs import CastCodec
from ..compressors import Compressor
from ..policies import rules
from ..transport import signals
from ..transport.group import is_elastic
from . import gains, norms, order, updates
from .gradients import DENSE, SPARSE, Gradient, conform, divide, kind_of
from .keys import underlying
from .operations import Operations
from .peers import Peers, Request

# The results of tapes that are still alive, by id.
_taped: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()


def already_reduced(gradients: Sequence[Gradient]) -> bool:
    """Whether these are the very tensors that a tape of ours gave."""
    return all(gradient is None or _taped.get(id(gradient)) is gradient for gradient in gradients)


class GradientExchange:
    """The settings of one tape or optimizer. Its state is the compressor's."""

    def __init__(
        self,
        compression: Compressor,
        process_set: hvd.ProcessSet,
        op: int,
        sparse_as_dense: bool,
        scale_local_gradients: bool = True,
        tape: bool = False,
    ) -> None:
        if op not in (hvd.Average, hvd.Sum):
            raise ValueError(rules.OP_REFUSAL)
        rules.refuse_local_steps(compression._runtime.options, "TensorFlow", "compress every step")
        self.peers, runtime = Peers.of(compression, process_set), compression._runtime
        norms.install()
        gains.install()
        self._runtime, self._process_set, self._summed = runtime, process_set, op == hvd.Sum
        self._stateful = rules.moves_every_weight(runtime.options)
        self._densify = sparse_as_dense or self._stateful
        self._scale_local, self._tape = scale_local_gradients, tape
        self._local: dict[int, tf.Variable] = {}

    def keep_local(self, variable: tf.Variable) -> None:
        rules.refuse_bypass(self._runtime.options, "local variables")
        self._local[id(underlying(variable))] = variable

    def is_local(self, variable: tf.Variable) -> bool:
        return bool(self._local) and id(underlying(variable)) in self._local

    @tf.autograph.experimental.do_not_convert
    def reduce(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[tf.Variable],
        scale: float | tf.Tensor = 0.0,
        rate: float | tf.Tensor = 1.0,
        decays: Callable[[tf.Variable], bool] = lambda variable: True,
        clip: float = math.inf,
    ) -> list[Gradient]:
        """`scale` is the loss scale if the caller knows it. `decays` lets a variable opt out.

        `clip` is the norm that the caller will clip the means to.
        """
        _require_python_operations()
        results = list(gradients)
        if not self._process_set.included():
            return results
        # A variable that is listed twice has the same gradient twice.
        places: dict[int, list[int]] = {}
        for position, variable in enumerate(variables):
            if not self.is_local(variable):
                places.setdefault(id(underlying(variable)), []).append(position)
            elif self._scale_local:
                results[position] = divide(results[position], self._size())
        shared = [positions[0] for positions in places.values()]
        specs = [self.peers.keys.describe(variables[position], position) for position in shared]
        if self._process_set.size() == 1 and not (is_elastic() or self._stateful):
            _operation(self._runtime.ledger.count_alone)
        else:
            decay = self._runtime.options.weight_decay
            coefficients = [decay and decay * decays(variables[position]) for position in shared]
            own = [results[position] for position in shared]
            kinds = "".join(map(kind_of, own)).replace(SPARSE, DENSE if self._densify else SPARSE)
            request = Request(specs, kinds, self._summed)
            weights = [underlying(variables[position]) for position in shared]
            if self._tape:
                self._refuse_inline(weights)
            # Only `_differentiable` may tie the means to the gradients, for a tape further out.
            with signals.deferred(), record.stop_recording():
                means = self._exchange(request, own, weights, coefficients, scale, rate, clip)
            if self._tape:
                means = self._differentiable(own, means)
            for positions, mean in zip(places.values(), means):
                for position in positions:
                    results[position] = mean
        if self._tape:
            _taped.update((id(result), result) for result in results if result is not None)
        return results

    def _refuse_inline(self, weights: list[tf.Variable]) -> None:
        """A graph keeps the compressor that it was traced with, and a cast needs no past."""
        forgetful = (
            isinstance(self._runtime.codec, CastCodec) and not self._runtime.options.momentum
        )
        if tf.executing_eagerly() and not forgetful:
            for variable in [w for w in weights if isinstance(w, tf.Variable)][-1:]:
                updates.refuse_inline(self._runtime, variable)

    def _size(self) -> int | tf.Tensor:
        number = self._process_set.process_set_id
        return hvd.size_op(process_set_id=number) if is_elastic() else self._process_set.size()

    def _differentiable(self, gradients: list[Any], means: list[Any]) -> list[Any]:
        """Give the means the derivative of an exact allreduce, if they may be differentiated."""
        if tf.executing_eagerly() and not record.could_possibly_record():
            return means
        op = hvd.Sum if self._summed else hvd.Average
        allreduce = functools.partial(hvd.allreduce, op=op, process_set=self._process_set)

        def link(gradient: tf.Tensor, mean: tf.Tensor) -> Gradient:
            if kind_of(mean) == SPARSE and kind_of(gradient) == SPARSE:
                values = _refusing(gradient.values, mean.values)
                return tf.IndexedSlices(values, mean.indices, mean.dense_shape)
            if kind_of(mean) != DENSE:
                return mean
            own = tf.zeros_like(mean) if gradient is None else tf.convert_to_tensor(gradient)
            norms.mark(linked := _linked(own, mean, allreduce), norms.mark_of(mean))
            return linked

        return list(map(link, gradients, means))

    def _exchange(
        self,
        request: Request,
        gradients: list[Any],
        weights: list[tf.Variable],
        decays: list[float],
        scale: float | tf.Tensor,
        rate: float | tf.Tensor,
        clip: float,
    ) -> list[Any]:
        eager = tf.executing_eagerly()
        if not eager:
            with tf.init_scope():
                kinds = self.peers.kinds_for_graph(request, weights)
            request = Request(request.specs, kinds, self._summed)
        step = Operations(self._runtime, self.peers, request, weights, decays, self._tape)
        if eager:
            step.agree(fixed=False)
        specs, dense, sparse = request.specs, *map(step.request.positions, (DENSE, SPARSE))
        gradients = list(map(conform, gradients, specs, step.request.kinds))

        def begin(scale: float | tf.Tensor, rate: float | tf.Tensor, *first: tf.Tensor) -> None:
            if not eager:
                step.agree(fixed=True)
            step.begin(scale, rate)
            step.submit(*first)

        # An operation for each bucket's worth, so that coding overlaps the backward pass.
        groups = order.portions(specs, dense, self._runtime.options.bucket_bytes // 4)
        inputs = [[_codable(gradients[position]) for position in group] for group in groups]
        held = [
            part
            for slices in (gradients[position] for position in sparse)
            for part in (_float32(slices.values), tf.cast(slices.indices, tf.int64))
        ]
        held += [_codable(weights[position]) for position in dense if decays[position]]
        # In a graph, this puts the last update of these weights ahead of our own look at them.
        updated = None if eager else tf.group([v.value() for v in step.sampled().values()])
        last = _operation(begin, [_float32(scale), _float32(rate), *inputs[0]], updated)
        for group in inputs[1:]:
            order.compute_after(last, group)
            last = _operation(step.submit, group, last)
        if held:
            last = _operation(step.hold, held, last)
        dtypes = [
            tf.float32,
            tf.float32,
            *(gradient.dtype for group in inputs for gradient in group),
        ]
        dtypes += [tf.float32, tf.int64] * len(sparse)
        outputs = iter(_results(functools.partial(step.finish, clip), dtypes, last))

        gain, runtime = _shaped(next(outputs), (), tf.float32), self._runtime
        noisy = runtime.ledger.chooses or runtime.codec.traits.noise_inflation != (1, 1)
        may_gain = noisy and runtime.options.adam_correction
        gains.leave(gain, [weights[position] for position in dense], may_gain)
        inflations = _shaped(next(outputs), (len(dense),), tf.float32)
        for index, position in enumerate(dense):
            spec = specs[position]
            gradients[position] = _shaped(next(outputs), spec.shape, spec.dtype)
            note_clip = functools.partial(self.peers.clips.__setitem__, spec.key)
            norms.mark(gradients[position], norms.Mark(inflations, index, note_clip))
        for position in sparse:
            spec, own = specs[position], gradients[position]
            values = _shaped(next(outputs), (None, *spec.shape[1:]), spec.dtype)
            indices = _shaped(next(outputs), (None,), own.indices.dtype)
            gradients[position] = tf.IndexedSlices(values, indices, own.dense_shape)
        return gradients


def _linked(
    gradient: tf.Tensor, mean: tf.Tensor, backward: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """`mean`, as a function of `gradient` whose derivative `backward` gives."""

    @tf.custom_gradient
    def link(gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(mean), backward

    return link(gradient)


def _refusing(gradient: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    def refuse(upstream: tf.Tensor) -> tf.Tensor:
        raise ValueError(
            "a sparse gradient from a distributed tape cannot be differentiated again; "
            "make that tape with sparse_as_dense=True"
        )

    return _linked(gradient, mean, refuse)


def _require_python_operations() -> None:
    if tf.executing_eagerly():
        return
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile the exchange of compressed gradients. Pass jit_compile=False to "
            "compile() or tf.function; functions that only compute the loss may still use XLA."
        )
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ValueError("compression needs TensorFlow 2's eager execution; use tf.function")


def _operation(
    function: Callable[..., Any], inputs: Sequence[Any] = (), after: tf.Operation | None = None
) -> Any:
    """Call now, or add the call to the graph. `py_function` passes its inputs without a copy."""
    if tf.executing_eagerly():
        return function(*inputs)
    with _on_host(after):
        return tf.py_function(_unconverted(function), inputs, [], name="hvd_compress")


def _results(
    function: Callable[[], list[Any]], dtypes: list[tf.DType], after: tf.Operation | None
) -> Any:
    """The same for a call with results, which `numpy_function` takes without a copy."""
    if tf.executing_eagerly():
        return map(tf.convert_to_tensor, function())
    with _on_host(after):
        results = tf.numpy_function(_unconverted(function), [], dtypes, name="hvd_compress")
    return tf.nest.flatten(results)


def _on_host(after: tf.Operation | None) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(tf.device("CPU"))
    stack.enter_context(tf.control_dependencies([] if after is None else [after]))
    return stack


def _unconverted(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(functools.partial(function))


def _float32(value: tf.Tensor) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    return value if value.dtype == tf.float32 else tf.cast(value, tf.float32)


def _codable(value: tf.Tensor) -> tf.Tensor:
    """The kernels work in every dtype that can be compressed, but float64."""
    value = tf.convert_to_tensor(value)
    return _float32(value) if value.dtype == tf.float64 else value


def _shaped(value: tf.Tensor, shape: tuple[int | None, ...], dtype: tf.DType | str) -> tf.Tensor:
    value.set_shape(shape)
    return value if value.dtype == dtype else tf.cast(value, dtype)
