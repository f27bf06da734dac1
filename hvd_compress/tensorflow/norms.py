"""Lets TensorFlow's clipping by norm see the norm of the exact mean, which noise would raise."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import clip_ops

from .. import seams
from ..exchange import Exchange, Work
from ..policies.clipping import MOST_INFLATION

_MARK = "_hvd_compress"


def inflations(
    exchange: Exchange, work: Work, means: Sequence[np.ndarray], scale: float
) -> np.ndarray:
    """How many times the coding has raised the norm of each of a step's means."""
    if not (exchange.sends_late and work.norm > 0 and not work.ended):
        return np.array(exchange.norm_inflation(), np.float32)
    squares = sum(np.square(mean, dtype=np.float32).sum(dtype=float) for mean in means)
    bound = work.norm * scale * (exchange.group.size if exchange.summed else 1)
    return np.full(len(means), np.clip(np.sqrt(squares) / bound, 1, MOST_INFLATION), np.float32)


def mark(mean: tf.Tensor, inflations: tf.Tensor, index: int) -> None:
    setattr(mean, _MARK, (inflations, index))


def copy_mark(source: Any, target: Any) -> None:
    if known := getattr(source, _MARK, None):
        mark(target, *known)


def inflation_of(gradient: Any) -> tf.Tensor | None:
    """For a tensor that an exchange has given."""
    known = getattr(gradient, _MARK, None)
    return None if known is None else tf.cast(known[0][known[1]], gradient.dtype)


@functools.cache
def install() -> None:
    """`tf.clip_by_global_norm` looks up the first function when it is called."""

    @seams.wrap(clip_ops, "global_norm", "t_list")
    def global_norm(original: seams.Original, t_list: Any, *args: object, **kwargs: object) -> Any:
        if isinstance(t_list, (list, tuple)):
            t_list = [
                t if (factor := inflation_of(t)) is None else tf.norm(t) / factor for t in t_list
            ]
        return original(t_list, *args, **kwargs)

    @seams.wrap(clip_ops, "clip_by_norm", "t clip_norm")
    def clip_by_norm(
        original: seams.Original, t: Any, clip_norm: Any, *args: object, **kwargs: object
    ) -> Any:
        if (factor := inflation_of(t)) is not None:
            clip_norm = tf.cast(clip_norm, t.dtype) * factor
        return original(t, clip_norm, *args, **kwargs)

    tf.linalg.global_norm, tf.clip_by_norm = clip_ops.global_norm, clip_ops.clip_by_norm
