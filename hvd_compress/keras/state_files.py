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
            # A later epoch resumes for certain, and its first step still compares the weights.
            fits = functools.partial(
                _may_keep, compression, model, trusted=bool(epoch or group.rank)
            )
            companion.resume(compression, load, file, fits, expected=epoch > 0)

    def _file(self, epoch: int, number: int) -> str:
        return self.path.format(epoch=epoch) + (f".{number}" if number > 1 else "")


def _may_keep(compression: Compressor, model: tf.keras.Model, trusted: bool) -> bool:
    """Whether most of the state is of this model's weights. Another model may have the rest."""
    if trusted:
        return True
    variables = [v for v in map(underlying, weights_of(model)) if isinstance(v, tf.Variable)]
    present = {mark_of(variable) for variable in variables if variable.dtype.is_floating}
    states = [state for state in compression._runtime.store.tensors.values() if state.ranks]
    return 2 * sum(state.mark in present for state in states) > len(states)
