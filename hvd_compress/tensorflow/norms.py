"""Lets TensorFlow's clipping by norm see the norm of the exact mean, which noise would raise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import clip_ops

from .. import seams
from ..exchange import Exchange, Work
from ..policies.clipping import MOST_INFLATION

_MARK = "_hvd_compress"


def inflations(exchange: Exchange, work: Work, means: Sequence[np.ndarray]) -> np.ndarray:
    """How many times the coding has raised the norm of each of a step's means."""
    if not (exchange.sends_late and work.norm > 0 and not work.ended):
        return np.array(exchange.norm_inflation(), np.float32)
    squares = sum(np.square(mean, dtype=np.float32).sum(dtype=float) for mean in means)
    bound = work.norm * work.loss_scale * (exchange.group.size if exchange.summed else 1)
    return np.full(len(means), np.clip(np.sqrt(squares) / bound, 1, MOST_INFLATION), np.float32)


class Mark(NamedTuple):
    """It is put on a tensor that an exchange has given."""

    inflations: tf.Tensor
    place: int
    note_clip: Callable[[float], None]


def mark(mean: tf.Tensor, known: Mark | None) -> None:
    setattr(mean, _MARK, known)


def mark_of(gradient: Any) -> Mark | None:
    return getattr(gradient, _MARK, None)


def inflation_of(gradient: Any) -> tf.Tensor | None:
    known = mark_of(gradient)
    return None if known is None else tf.cast(known.inflations[known.place], gradient.dtype)


def note_clip(gradients: Sequence[Any], norm: Any) -> None:
    """A threshold that a graph computes stays unknown."""
    marks = list(filter(None, map(mark_of, gradients)))
    if marks and np.ndim(norm := tf.get_static_value(norm)) == 0 and norm is not None:
        for known in marks:
            known.note_clip(float(norm))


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
            note_clip([t], clip_norm)
            clip_norm = tf.cast(clip_norm, t.dtype) * factor
        return original(t, clip_norm, *args, **kwargs)

    @seams.wrap(clip_ops, "clip_by_global_norm", "t_list clip_norm")
    def clip_by_global_norm(
        original: seams.Original, t_list: Any, clip_norm: Any, *args: object, **kwargs: object
    ) -> Any:
        note_clip(t_list if isinstance(t_list, (list, tuple)) else (), clip_norm)
        return original(t_list, clip_norm, *args, **kwargs)

    tf.clip_by_global_norm = clip_ops.clip_by_global_norm
    tf.linalg.global_norm, tf.clip_by_norm = clip_ops.global_norm, clip_ops.clip_by_norm
