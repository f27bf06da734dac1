"""Finds out from the weights what a TensorFlow loop has done with its means.

A tape does not see the update. So its step stays open until those weights are exchanged again.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ..exchange import Exchange, Runtime, Undecided, Work
from ..policies import updates
from ..policies.clipping import SPIKE_STEPS
from ..transport.horovod_tensorflow import share

_INLINE = (
    "each step has had a new compressor, which cannot feed back or draw anew. Make it once, before "
    "the loop, and pass that same object to each DistributedGradientTape."
)


def sampled(weights: Sequence[tf.Variable | tf.Tensor]) -> dict[int, tf.Variable]:
    """By index, the variables that stand for all. A watched tensor cannot show an update."""
    variables = [index for index, weight in enumerate(weights) if isinstance(weight, tf.Variable)]
    return {index: weights[index] for index in updates.sampled(variables)}


class UpdateTracker:
    """Follows the steps of one exchange, whose tensors have these `keys`.

    `clips` has, by key, the norms that the loop has been seen to clip to.
    """

    def __init__(
        self, undecided: Undecided, keys: Sequence[str], clips: Mapping[str, float]
    ) -> None:
        self._clips = clips
        self._undecided, self.keys = undecided, set(keys)
        self._vanished = updates.Vanished()
        self._variables: dict[int, weakref.ref[tf.Variable]] = {}
        self._work: Work | None = None
        self._weights = self._means = np.zeros(0)

    def begin(self, exchange: Exchange, variables: dict[int, tf.Variable]) -> None:
        """Before a step starts: if the weights were restored, the residuals are of no use."""
        self._variables = {index: weakref.ref(variable) for index, variable in variables.items()}
        self._weights = _values([share(variable.value()) for variable in variables.values()])
        keys = tuple(exchange.specs[index].key for index in variables)
        back = exchange.runtime.store.trails.steps_back(keys, self._weights)
        if back > 1 and updates.is_restore(exchange.habits, back, SPIKE_STEPS):
            self._vanished.unlearn()
            exchange.forget()

    def track(self, work: Work, means: Sequence[np.ndarray]) -> None:
        if not self._variables:
            work.commit()
        elif not work.ended:
            self._work, self._means = work, _values([means[index] for index in self._variables])
            self._undecided.add(work, self)

    def conclude(self) -> None:
        work, self._work = self._work, None
        if work is None:
            return
        self._undecided.pop(work, None)
        if work.ended or (change := self._change()) is None:
            work.commit()
        elif change.any():
            self._count(work, change)
        elif not self._means.any() or self._vanished.add(
            work.habits, self._means, work.norm, work.habits.updates
        ):
            work.commit()
        else:
            # The step is counted, since weights may differ between ranks until they are broadcast.
            work.habits.drops = True
            work.commit(dropped=range(len(self.keys)))

    def awaits_update(self) -> bool:
        expected = self._work is not None and self._work.habits.updates
        return expected and (change := self._change()) is not None and not change.any()

    def _count(self, work: Work, change: np.ndarray) -> None:
        work.habits.updates = True
        fit, applied = self._vanished.learn_from_weights(
            work.habits, work.norm, change, self._means
        )
        clip = min(self._clips.get(key, math.inf) for key in self.keys)
        dropped = () if fit.has_latest else range(len(self.keys))
        work.commit(share=clip / work.norm if work.norm > clip else applied, dropped=dropped)
        if fit.mistaken:
            work.forget()

    def _change(self) -> np.ndarray | None:
        """None if the variables are gone."""
        alive = [v for reference in self._variables.values() if (v := reference()) is not None]
        if len(alive) < len(self._variables):
            return None
        return updates.change(self._weights, _values([share(v.value()) for v in alive]))


def refuse_inline(runtime: Runtime, variable: tf.Variable) -> None:
    """Before a tape's step: refuse the third like compressor in a row to have only one update."""
    if runtime.ledger.steps:
        vars(variable).pop("_hvd_compress", None)
        return
    weights = _values([share(variable.value())]).tobytes()
    config, before, count = vars(variable).get("_hvd_compress", (None, weights, 0))
    count = count + 1 if config == runtime.config and before != weights else 0
    vars(variable)["_hvd_compress"] = runtime.config, weights, count
    if count >= 2:
        raise ValueError(_INLINE)


def _values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    parts = [array.take(updates.positions(array.size)).astype(float) for array in arrays]
    return np.concatenate([np.zeros(0), *parts])
