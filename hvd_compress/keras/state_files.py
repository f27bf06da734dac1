"""The files in which the callback keeps the state of a model's compressors."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import tensorflow as tf

from .. import checkpoint
from ..checkpoint import companion
from ..checkpoint.files import as_path
from ..compressors import Compressor
from ..tensorflow.keys import mark_of, underlying
from .broadcast import weights_of


class StateFiles:
    """The first compressor's is `path`. Those of others have `.2`, `.3` and so on after that."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = str(as_path(path))
        try:
            self._file(0, 1)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"path may hold {{epoch}} and no other field: {path}") from error

    def save(self, compressors: Sequence[Compressor], epoch: int) -> None:
        for number, compression in enumerate(compressors, 1):
            with companion.saving():
                checkpoint.save(compression, self._file(epoch, number))

    def restore(self, compressors: Sequence[Compressor], model: tf.keras.Model, epoch: int) -> None:
        """On all ranks. A worker that joins an elastic job gets its state from the others."""
        for number, compression in enumerate(compressors, 1):
            states, group = compression._runtime.store.tensors, checkpoint.group_of(compression)
            has_state = any(state.ranks for state in states.values())
            if group is None or any(group.gather_json(__name__, has_state)):
                continue
            load = functools.partial(
                checkpoint.load, compression, file := self._file(epoch, number)
            )
            fits = functools.partial(_fits, compression, model, resumes=epoch > 0)
            companion.resume(compression, load, file, fits, expected=epoch > 0)

    def _file(self, epoch: int, number: int) -> str:
        return self.path.format(epoch=epoch) + (f".{number}" if number > 1 else "")


def _fits(compression: Compressor, model: tf.keras.Model, resumes: bool) -> bool:
    """Find the weights that the state was saved with, frozen ones too.

    A job at epoch 0 is new unless it has most of them. Any other gets no state for the rest either,
    but its weights may be loaded as late as the first step.
    """
    runtime, variables = compression._runtime, map(underlying, weights_of(model))
    present = {mark_of(v) for v in variables if isinstance(v, tf.Variable) and v.dtype.is_floating}
    states = {key: state for key, state in runtime.store.tensors.items() if state.ranks}
    found = [key for key, state in states.items() if state.mark in present]
    for key in found:
        states[key].recognised = True
    runtime.note_names(found)
    return resumes or 2 * len(found) > len(states)
