"""The seam in `horovod._keras`, which all three of Horovod's Keras entry points go through."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import horovod._keras as shared
import horovod.tensorflow as hvd

from .. import seams
from ..compressors import compressor_of, is_ours
from ..config import validation
from ..policies.rules import OP_REFUSAL
from . import horovod_callbacks
from .distribution import Settings, build, is_keras_3
from .optimizer import copy_of, distribute, distribution_of, prepare

_SETTINGS = (
    "optimizer compression sparse_as_dense op backward_passes_per_step "
    "average_aggregated_gradients process_set scale_local_gradients"
)


def install(module: ModuleType) -> None:
    import tensorflow as tf

    tf.keras.optimizers  # noqa: B018  (TensorFlow imports its Keras on first use.)
    for name in ("keras", "tf_keras"):
        if name in sys.modules:
            prepare(sys.modules[name])
    horovod_callbacks.install()

    @seams.wrap(hvd.elastic.TensorFlowKerasState, "__init__", "model optimizer")
    def make_state(original: seams.Original, *args: object, **kwargs: object) -> None:
        """A worker that joins must have as many variables as the others, who have trained."""
        given = seams.arguments(original, *args, **kwargs)
        own = getattr(model := given["model"], "optimizer", None)
        if is_keras_3(own) and given["optimizer"] in (None, own) and model.built:
            build(own, model.trainable_weights)
        original(*args, **kwargs)

    @seams.wrap(shared, "create_distributed_optimizer", _SETTINGS)
    def create(original: seams.Original, *args: object, **kwargs: object) -> Any:
        given = seams.arguments(original, *args, **kwargs)
        if not is_ours(given["compression"]):
            return original(*args, **kwargs)
        optimizer, process_set = given["optimizer"], given["process_set"]
        if distribution_of(optimizer):
            raise ValueError("this optimizer is already distributed; wrap the plain one")
        group = "tensorflow", process_set.process_set_id
        compression = compressor_of(given["compression"], group)
        # Like Horovod, leave the user's optimizer as it is.
        copy = copy_of(optimizer)
        distribution = distribution_of(distribute(copy, compression, _settings(given)))
        if distribution and hvd.is_initialized():
            distribution.exchange  # noqa: B018  (Ties the compressor to its ranks, for `load`.)
        return copy

    @seams.wrap(
        shared, "load_model", "keras wrap_optimizer filepath custom_optimizers custom_objects"
    )
    def load_model(original: seams.Original, *args: object, **kwargs: object) -> Any:
        given = seams.arguments(original, *args, **kwargs)
        compression = inspect.getclosurevars(given["wrap_optimizer"]).nonlocals["compression"]
        if not is_ours(compression):
            return original(*args, **kwargs)
        known = {kind.__name__: kind for kind in given["custom_optimizers"] or ()}
        known.update(given["custom_objects"] or {})
        model = given["keras"].models.load_model(given["filepath"], custom_objects=known)
        if getattr(model, "optimizer", None) is not None:
            saved = distribution_of(model.optimizer)
            compression = compressor_of(compression, ("tensorflow", 0))
            distribute(model.optimizer, compression, saved.settings if saved else Settings())
        return model


def _settings(given: Mapping[str, Any]) -> Settings:
    op, process_set = _op_asked_for(given["op"]), given["process_set"]
    if op not in (hvd.Average, hvd.Sum):
        raise ValueError(OP_REFUSAL)
    passes = validation.integer("backward_passes_per_step", given["backward_passes_per_step"], 1)
    return Settings(
        summed=op == hvd.Sum,
        sparse_as_dense=bool(given["sparse_as_dense"]),
        backward_passes_per_step=passes,
        average_aggregated_gradients=bool(given["average_aggregated_gradients"]),
        scale_local_gradients=bool(given["scale_local_gradients"]),
        ranks=None if process_set.process_set_id == 0 else list(process_set.ranks),
    )


def _op_asked_for(op: int) -> int:
    """`horovod.tensorflow.DistributedOptimizer` drops its `op` on the way here.

    Only its frame still has the value, and no seam can pass it on. Python looks that function up
    before it makes the compressor among its arguments, which is when seams go in, and a program
    may have imported it by name long before. Without this, `op=Sum` would silently average.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(hvd.DistributedOptimizer).__code__:
        frame = frame.f_back
    return int(frame.f_locals["op"]) if frame else op
