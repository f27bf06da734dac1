"""Distributed subclasses of Keras optimizers, for Keras 3, tf-keras and Keras 2.

They reduce where gradients are applied, which every training loop passes through. A
LossScaleOptimizer skips its inner optimizer when its own gradients are not finite, so the
reduction has to come before that too.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from .. import seams
from ..compressors import Compressor, from_config
from ..seams import internals
from ..tensorflow import norms
from . import gains
from .distribution import Distribution, Optimizer, Settings, inner_of, is_keras_3

#: Of the config in saved models. docs/formats.md describes it.
FORMAT_VERSION = 1
_OWN_KEYS = {"version", "keras", "optimizer", "compression", "settings"}


def distribution_of(optimizer: Optimizer) -> Distribution | None:
    """The distribution of an optimizer, or of the one inside a LossScaleOptimizer."""
    inner = inner_of(optimizer)
    return inner._hvd_compress if isinstance(inner, DistributedOptimizer) else None


def distribute(optimizer: Optimizer, compression: Compressor, settings: Settings) -> Optimizer:
    """Make this very optimizer distributed, and give it back."""
    inner = inner_of(optimizer)
    distribution = Distribution(compression, settings)
    distribution.check(inner)
    if not isinstance(inner, DistributedOptimizer):
        object.__setattr__(inner, "__class__", _subclass(inner.__class__))
    object.__setattr__(inner, "_hvd_compress", distribution)
    return optimizer


def copy_of(optimizer: Optimizer) -> Optimizer:
    """A new optimizer with the same settings, also those that its config leaves out."""
    inner = inner_of(optimizer)
    kinds: tuple[type, type] = type(inner), type(getattr(inner, "_learning_rate", None))
    with _keras_of(type(inner)).utils.custom_object_scope({kind.__name__: kind for kind in kinds}):
        copy = type(optimizer).from_config(optimizer.get_config())
    for source, target in ((optimizer, copy), (inner, inner_of(copy))):
        vars(target).update(
            (name, value)
            for name, value in vars(source).items()
            if name.startswith("_exclude_from_weight_decay")
        )
    return copy


class _Variables(list[Any]):
    """Horovod calls `optimizer.variables()`, which in Keras 3 is a list."""

    def __call__(self) -> _Variables:
        return self

    def __radd__(self, other: list[Any]) -> _Variables:
        return _Variables([*other, *self])


class DistributedOptimizer:
    """The part that all subclasses share, and the class that saved models name."""

    _hvd_compress: Distribution
    _plain_class: Any

    @property
    def compression(self) -> Compressor:
        return self._hvd_compress.compression

    @property
    def process_set(self) -> hvd.ProcessSet:
        return self._hvd_compress.process_set

    def register_local_var(self, var: tf.Variable) -> None:
        self._hvd_compress.keep_local(var)

    def get_config(self) -> dict[str, Any]:
        """The plain optimizer's settings, and beside them what makes this one again."""
        plain: Optimizer = object.__new__(self._plain_class)
        plain.__dict__.update(vars(self))
        keras = _keras_of(self._plain_class)
        return {
            **plain.get_config(),
            "version": FORMAT_VERSION,
            "keras": keras.__name__,
            "optimizer": keras.optimizers.serialize(plain),
            "compression": self.compression.get_config(),
            "settings": dataclasses.asdict(self._hvd_compress.settings),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        if config["version"] != FORMAT_VERSION:
            raise ValueError(f"the optimizer has format {config['version']}; upgrade hvd_compress")
        keras = _keras_of(cls._plain_class)
        # Keras 2 would turn an optimizer of today into its legacy one.
        how = {} if is_keras_3(cls._plain_class) else {"use_legacy_optimizer": False}
        stored = dict(config["optimizer"])
        # A user who edits the config changes the settings at its top level.
        edited = {key: config[key] for key in stored["config"] if key in config.keys() - _OWN_KEYS}
        stored["config"] = {**stored["config"], **edited}
        plain = keras.optimizers.deserialize(stored, custom_objects, **how)
        return distribute(plain, from_config(config["compression"]), Settings(**config["settings"]))


class _Keras3(DistributedOptimizer):
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        _apply(self._plain_class.apply, self, grads, trainable_variables)


class _Keras2(DistributedOptimizer):
    def apply_gradients(self, grads_and_vars: Any, *args: object, **kwargs: object) -> Any:
        original = self._plain_class.apply_gradients
        return _apply_gradients(original, self, grads_and_vars, *args, **kwargs)


def _apply(
    original: seams.Original, outermost: Optimizer, grads: Any, trainable_variables: Any = None
) -> Any:
    distribution = distribution_of(outermost)
    known = outermost._trainable_variables
    variables = list(known if trainable_variables is None else trainable_variables)
    if distribution is None or len(variables) != len(grads):  # Keras explains the latter.
        return original(outermost, grads, trainable_variables)
    inner = inner_of(outermost)
    return distribution.apply(
        outermost, inner, grads, variables, lambda means: original(outermost, means, variables)
    )


def _apply_gradients(
    original: seams.Original,
    outermost: Optimizer,
    grads_and_vars: Iterable[Any],
    *args: object,
    **kwargs: object,
) -> Any:
    distribution = distribution_of(outermost)
    if distribution is None:
        return original(outermost, grads_and_vars, *args, **kwargs)
    pairs = list(grads_and_vars)
    gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def update(means: list[Any]) -> Any:
        return original(outermost, list(zip(means, variables)), *args, **kwargs)

    inner = inner_of(outermost)
    return distribution.apply(outermost, inner, gradients, variables, update)


def _clip_gradients(original: seams.Original, optimizer: Optimizer, grads: Sequence[Any]) -> Any:
    """Have any optimizer clip each coded mean as if it had the norm of the exact one."""
    distribution = distribution_of(optimizer)
    # Loss scaling and accumulation make other tensors of the means.
    means = [mean for mean in distribution.means if mean is not None] if distribution else grads
    by_norm = optimizer.clipnorm or optimizer.global_clipnorm
    if not (by_norm and len(means) == len(grads)):
        return original(optimizer, grads)
    norms.note_clip(means, by_norm)
    factors = list(map(norms.inflation_of, means))
    shrunk = [g if f is None else g / tf.cast(f, g.dtype) for g, f in zip(grads, factors)]
    clipped = original(optimizer, shrunk)
    return [g if f is None else g * tf.cast(f, g.dtype) for g, f in zip(clipped, factors)]


def _aggregate_gradients(
    original: seams.Original, optimizer: Optimizer, grads_and_vars: Any
) -> Any:
    """Keras 2 makes other tensors of the means here, before it clips them."""
    given = list(grads_and_vars)
    for (mean, _), (copy, _) in zip(given, aggregated := list(original(optimizer, given))):
        if known := norms.mark_of(mean):
            norms.mark(copy, known)
    return aggregated


def _scale_loss(original: seams.Original, optimizer: Optimizer, loss: Any) -> Any:
    """Note the scale on the scaled loss, where a distributed tape finds it."""
    if tf.is_tensor(scaled := original(optimizer, loss)):
        scaled._hvd_compress_scale = original(optimizer, tf.constant(1.0))
    return scaled


def _keras_of(kind: type) -> ModuleType:
    for base in kind.__mro__:
        package = base.__module__.split(".")[0]
        if package in ("keras", "tf_keras"):
            return importlib.import_module(package)
    raise TypeError(f"{kind.__name__} is not an optimizer of Keras")


@functools.cache
def _subclass(plain: type) -> type:
    keras = _keras_of(plain)
    prepare(keras)
    flavour = _Keras3 if is_keras_3(plain) else _Keras2
    members = {"_plain_class": plain, "__module__": __name__}
    made = type(plain)("DistributedOptimizer", (flavour, plain), members)
    keras.utils.register_keras_serializable("hvd_compress")(made)
    return made


@functools.cache
def prepare(keras: Any) -> None:
    """Teach one Keras to load our optimizers, to treat our means rightly, and to avoid XLA."""
    base = keras.optimizers.Optimizer
    internals.check("keras 3" if is_keras_3(base) else "keras 2", keras.__name__)
    loader = type("DistributedOptimizer", (DistributedOptimizer,), {"_plain_class": base})
    keras.utils.register_keras_serializable("hvd_compress")(loader)
    seams.wrap(base, "_clip_gradients", "grads")(_clip_gradients)
    gains.install(keras)
    for name in ("compression", "process_set", "register_local_var"):
        inner = property(operator.attrgetter(f"inner_optimizer.{name}"))
        setattr(keras.mixed_precision.LossScaleOptimizer, name, inner)
    if not is_keras_3(base):
        seams.wrap(base, "aggregate_gradients", "grads_and_vars")(_aggregate_gradients)
        for kind in keras.mixed_precision.LossScaleOptimizer.__subclasses__():
            seams.wrap(kind, "apply_gradients", "grads_and_vars")(_apply_gradients)
            seams.wrap(kind, "get_scaled_loss", "loss")(_scale_loss)
        return
    listed = base.variables.fget
    base.variables = property(lambda optimizer: _Variables(listed(optimizer)))
    seams.wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", "loss")(_scale_loss)
    seams.wrap(keras.optimizers.LossScaleOptimizer, "apply", "grads trainable_variables")(_apply)

    @seams.wrap(keras.Model, "_resolve_auto_jit_compile", "self")
    def resolve_auto(original: seams.Original, model: Any) -> bool:
        return not distribution_of(getattr(model, "optimizer", None)) and bool(original(model))
