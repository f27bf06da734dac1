"""One step of the engine on eager tensors. In a graph, each method is an operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..exchange import Engine, Runtime
from .gradients import DENSE, SPARSE, sum_repeats
from .peers import Peers, Request
from .transport import share

_TWICE = (
    "these gradients were already reduced by a DistributedGradientTape, and would be compressed "
    "twice. Use a plain optimizer after that tape, or a plain tf.GradientTape with this optimizer."
)


class Step:
    """`attend`, `begin`, `submit` the dense gradients in the engine's order, `hold`, `finish`.

    `decays` has a coefficient for each weight of the request.
    """

    def __init__(
        self, runtime: Runtime, peers: Peers, request: Request, decays: Sequence[float], tape: bool
    ) -> None:
        self.request = request
        self._runtime, self._peers, self._decays, self._tape = runtime, peers, decays, tape
        self._engine: Engine | None = None
        self._means: list[np.ndarray] = []
        self._held: list[tf.Tensor] = []

    def attend(self, fixed: bool) -> None:
        keys, taped = (spec.key for spec in self.request.specs), self._peers.taped
        if self._tape:
            taped.update(keys)
        elif not taped.isdisjoint(keys):
            taped.clear()
            raise ValueError(_TWICE)
        self.request, self._engine = self._peers.attend(self.request, fixed)

    def begin(self, scale: Any, rate: Any) -> None:
        """A `scale` of 0 stands for the compressor's own `loss_scale`."""
        assert self._engine is not None
        self._dense, self._means = self.request.positions(DENSE), []
        scale = float(scale) or self._runtime.options.current_scale()
        self._engine.begin(scale, [float(rate)] * len(self._dense))

    def submit(self, *gradients: tf.Tensor) -> None:
        assert self._engine is not None
        specs, take = self.request.specs, self._peers.pool.take
        indices = range(len(self._means), len(self._means) + len(gradients))
        try:
            means = [take(specs[self._dense[index]]) for index in indices]
            self._means += means
            self._engine.submit(zip(indices, (share(g).reshape(-1) for g in gradients), means))
        except BaseException:
            self._engine.abandon()
            raise

    def hold(self, *tensors: tf.Tensor) -> None:
        """Take each sparse gradient's values and indices, then the dense weights that decay."""
        self._held = list(tensors)

    def finish(self) -> list[np.ndarray]:
        """The dense means, then the values and indices of each sparse one."""
        engine, held, means, specs = self._engine, iter(self._held), self._means, self.request.specs
        assert engine is not None
        self._engine, self._held, self._means = None, [], []
        sparse = [(specs[p].key, next(held), next(held)) for p in self.request.positions(SPARSE)]
        decays = {
            index: (share(next(held)).reshape(-1), self._decays[position])
            for index, position in enumerate(self._dense)
            if self._decays[position]
        }
        gathered: list[np.ndarray] = []

        def gather_sparse() -> bool:
            for key, values, indices in sparse:
                gathered.extend(self._gather(key, values, indices))
            return all(np.isfinite(values).all() for values in gathered[::2])

        engine.finish(decays.get if decays else None, gather_sparse)
        return [mean.reshape(specs[p].shape) for p, mean in zip(self._dense, means)] + gathered

    def _gather(self, key: str, values: tf.Tensor, indices: tf.Tensor) -> list[np.ndarray]:
        transport, own = self._peers.transport, sum_repeats(values, indices)
        self._runtime.ledger.bypass(key, sum(share(part).nbytes for part in own), transport.size)
        values, indices = sum_repeats(*map(transport.allgather, own))
        return [
            (values if self.request.summed else values / transport.size).numpy(),
            indices.numpy(),
        ]
