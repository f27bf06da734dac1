"""What makes a Keras optimizer distributed: its settings, and the reduction before each update."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.common import process_sets

from ..compressors import Compressor
from ..policies import rules
from ..tensorflow.exchange import GradientExchange, already_reduced
from ..tensorflow.gradients import Gradient
from ..transport import signals
from .accumulator import Accumulator, accumulate_in_keras, passes_so_far

#: An optimizer of Keras 3, tf-keras or Keras 2, which share no base class.
Optimizer = Any


@dataclasses.dataclass
class Settings:
    """The arguments of `hvd.DistributedOptimizer` that matter here, in JSON's types."""

    summed: bool = False
    sparse_as_dense: bool = False
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    scale_local_gradients: bool = True
    ranks: list[int] | None = None  # of the process set, unless it is the global one
    has_local_variables: bool = False


class Distribution:
    """Needs Horovod to run only from the first update, so that a model can be loaded without."""

    def __init__(self, compression: Compressor, settings: Settings) -> None:
        self.compression, self.settings = compression, settings
        self._runtime = compression._runtime
        rules.refuse_local_steps(self._runtime.options, "Keras", "compress every step")
        self.local: list[tf.Variable] = []
        self._inside = False
        self._accumulator: Accumulator | None = None
        self._used: set[int] = set()
        #: Within an update, the means that the exchange has given for it.
        self.means: list[Gradient] = []

    @functools.cached_property
    def process_set(self) -> hvd.ProcessSet:
        ranks = self.settings.ranks
        if ranks is None:
            return hvd.global_process_set
        for number, members in process_sets._basics._get_process_set_ids_and_ranks().items():
            if list(members) == ranks:
                found = hvd.ProcessSet(ranks)
                found.process_set_id = number
                return found
        raise ValueError(f"this optimizer needs the process set of ranks {ranks}; add it first")

    @functools.cached_property
    def exchange(self) -> GradientExchange:
        hvd.size()  # Before `hvd.init()` this raises Horovod's own advice.
        s = self.settings
        op = hvd.Sum if s.summed else hvd.Average
        exchange = GradientExchange(
            self.compression, self.process_set, op, s.sparse_as_dense, s.scale_local_gradients
        )
        exchange.peers.taped.clear()
        return exchange

    def check(self, optimizer: Optimizer) -> None:
        def number(name: str) -> float:
            value = getattr(optimizer, name, None)
            value = value() if callable(value) else value
            return 0.0 if value is None else float(tf.convert_to_tensor(value))

        with tf.init_scope():
            momentum = number("momentum") or number("beta_1")
            traits = rules.OptimizerTraits(momentum, number("weight_decay"), is_adaptive(optimizer))
        self._runtime.check_optimizer(traits, warn=hvd.is_initialized() and hvd.rank() == 0)

    def keep_local(self, variable: tf.Variable) -> None:
        self.exchange.keep_local(variable)
        self.local.append(variable)
        self.settings.has_local_variables = True

    def reset(self) -> None:
        """Drop a step's passes so far, as ranks that have just joined have none."""
        if self._accumulator:
            self._accumulator.reset()

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        outermost: Optimizer,
        optimizer: Optimizer,
        gradients: Sequence[Gradient],
        variables: Sequence[tf.Variable],
        update: Callable[[list[Gradient]], Any],
    ) -> Any:
        """Reduce, and `update`. `outermost` is the optimizer, or a LossScaleOptimizer around it."""
        gradients, variables = list(gradients), list(variables)
        if self._inside or not variables:
            return update(gradients)
        if self.settings.has_local_variables and not self.local:
            raise ValueError(
                "this optimizer was saved with local variables; call register_local_var for each "
                "of them again before training"
            )
        self.check(optimizer)
        build(outermost, variables)
        taped = any(g is not None for g in gradients) and already_reduced(gradients)

        def reduce(local: list[Gradient]) -> list[Gradient]:
            self.means = local
            if taped:
                return local
            scale, rate = _loss_scale(outermost, optimizer), self._rate(optimizer)
            decays = getattr(optimizer, "_use_weight_decay", lambda variable: True)
            clip = _largest_norm(optimizer, variables)
            self.means = self.exchange.reduce(local, variables, scale, rate, decays, clip)
            return self.means

        def apply(means: list[Gradient]) -> Any:
            self._inside = True
            try:
                return update(means)
            finally:
                self._inside, self.means = False, []

        def reduce_and_update(local: list[Gradient]) -> Any:
            with signals.deferred():
                return apply(reduce(local))

        passes = self.settings.backward_passes_per_step
        if getattr(optimizer, "gradient_accumulation_steps", None) and not taped:
            if passes == 1:
                scale = _loss_scale(outermost, optimizer)
                return accumulate_in_keras(
                    optimizer, gradients, variables, scale, reduce, apply, self._used
                )
            rules.refuse_bypass(
                self._runtime.options,
                "an update only once under both gradient_accumulation_steps and "
                "backward_passes_per_step",
                "use one of those, or ",
            )
        if passes == 1:
            return reduce_and_update(gradients)
        if self._accumulator is None:
            self._accumulator = Accumulator(passes, self.settings.average_aggregated_gradients)
        iterations = passes_so_far(optimizer)  # As in Horovod, schedules count passes.
        self._accumulator.add(
            gradients, variables, reduce_and_update, lambda: iterations.assign_add(1)
        )
        return iterations

    def _rate(self, optimizer: Optimizer) -> float | tf.Tensor:
        if self._runtime.options.ef != "corrected":
            return 1.0
        if hasattr(optimizer, "_decayed_lr"):  # Keras 2's legacy optimizers
            return optimizer._decayed_lr(tf.float32)
        # On Keras 2, `learning_rate` is the last step's value of a schedule.
        rate = optimizer._learning_rate
        scheduled = callable(rate) and not is_keras_3(optimizer)
        return rate(optimizer.iterations) if scheduled else optimizer.learning_rate


def inner_of(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a LossScaleOptimizer, or any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_adaptive(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "epsilon") or hasattr(optimizer, "epsilon_1")  # That is Adafactor's.


def is_keras_3(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "stateless_apply")


def build(optimizer: Optimizer, variables: list[tf.Variable]) -> None:
    """Make the optimizer's own variables, unless it has them."""
    with tf.init_scope():
        if is_keras_3(optimizer):
            if not optimizer.built:
                optimizer.build(variables)
            return
        inner = inner_of(optimizer)
        with tf.name_scope(getattr(inner, "name", None) or inner._name):
            (getattr(inner, "_create_all_weights", None) or inner.build)(variables)


def _largest_norm(optimizer: Optimizer, variables: Sequence[tf.Variable]) -> float:
    """About the largest norm of all gradients that the optimizer's own clipping lets through."""
    if by_norm := optimizer.global_clipnorm or optimizer.clipnorm:
        return float(by_norm)
    if not optimizer.clipvalue:
        return math.inf
    values = sum(math.prod(variable.shape) for variable in variables)
    return float(optimizer.clipvalue * math.sqrt(values))


def _loss_scale(outermost: Optimizer, optimizer: Optimizer) -> float | tf.Tensor:
    """What the gradients were multiplied by, or 0 if Keras does not know."""
    if outermost is optimizer:
        return float(getattr(optimizer, "loss_scale_factor", None) or 0)
    return outermost.dynamic_scale if is_keras_3(optimizer) else 1.0  # Keras 2 unscales first.
