"""One step of the core on eager tensors. In a graph, each method is an operation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ..exchange import Exchange, Runtime, StepContext, Work
from ..policies import noise
from ..transport.horovod_tensorflow import share
from . import norms, updates
from .gradients import DENSE, SPARSE
from .peers import Peers, Request
from .sparse import gather_sum

_TWICE = (
    "these gradients were already reduced by a DistributedGradientTape, and would be compressed "
    "twice. Use a plain optimizer after that tape, or a plain tf.GradientTape with this optimizer."
)


class Operations:
    """`agree`, `begin`, `submit` the dense gradients in the exchange's order, `hold`, `finish`.

    `decays` has a coefficient for each weight of the request. TensorFlow's tensors must not be
    changed, so the means go to arrays of their own. A tape's step stays open once it is finished.
    """

    def __init__(
        self,
        runtime: Runtime,
        peers: Peers,
        request: Request,
        weights: Sequence[tf.Variable],
        decays: Sequence[float],
        tape: bool,
    ) -> None:
        self.request, self._weights = request, weights
        self._runtime, self._peers, self._decays, self._tape = runtime, peers, decays, tape
        self._exchange: Exchange | None = None
        self._work: Work | None = None
        self._means: list[np.ndarray] = []
        self._held: list[tf.Tensor] = []

    def agree(self, fixed: bool) -> None:
        keys, taped = (spec.key for spec in self.request.specs), self._peers.taped
        if self._tape:
            taped.update(keys)
        elif not taped.isdisjoint(keys):
            taped.clear()
            raise ValueError(_TWICE)
        self.request, self._exchange = self._peers.agree(self.request, self._weights, fixed)

    def sampled(self) -> dict[int, tf.Variable]:
        """The variables that `agree` and `begin` read."""
        return updates.sampled([self._weights[p] for p in self.request.positions(DENSE)])

    def begin(self, scale: tf.Tensor, rate: tf.Tensor) -> None:
        """A `scale` of 0 stands for the compressor's own `loss_scale`."""
        exchange, self._means = self._exchange, []
        assert exchange is not None
        self._peers.tracker(exchange).begin(exchange, self.sampled())
        scale = float(scale) or self._runtime.options.current_scale()
        context = StepContext(scale, [float(rate)] * len(exchange.specs), checked=True)
        self._work = exchange.start(context)

    def submit(self, *gradients: tf.Tensor) -> None:
        assert self._work is not None
        arrays, pools, first = list(map(share, gradients)), self._peers.pools, len(self._means)
        specs = [self.request.specs[p] for p in self.request.positions(DENSE)[first:]]
        means = [pools[s.key].take(a.size, a.dtype).reshape(s.shape) for s, a in zip(specs, arrays)]
        self._means += means
        self._work.add(range(first, len(self._means)), arrays, means)

    def hold(self, *tensors: tf.Tensor) -> None:
        """Take each sparse gradient's values and indices, then the dense weights that decay."""
        self._held = list(tensors)

    def finish(self, clip: float) -> list[np.ndarray]:
        """The gain, the inflation of the dense means' norms, those means, and the sparse in parts.

        An optimizer will `clip` them to this norm, which may be infinite.
        """
        work, exchange, held, means = self._work, self._exchange, iter(self._held), self._means
        assert work is not None and exchange is not None
        self._exchange, self._work, self._held, self._means = None, None, [], []
        sparse = {p: (next(held), next(held)) for p in self.request.positions(SPARSE)}
        rates = [self._decays[position] for position in self.request.positions(DENSE)]
        if decayed := [index for index, rate in enumerate(rates) if rate]:
            work.decay(decayed, list(map(share, held)), [rates[index] for index in decayed])
        work.wait()
        gathered = [part for p in sparse for part in self._gather(p, sparse[p])]
        if not all(np.isfinite(values).all() for values in gathered[::2]):
            work.reject()
        inflations = np.ones(len(means), np.float32)
        if self._tape or clip < math.inf:
            inflations = norms.inflations(exchange, work, means)
        if self._tape:
            self._peers.tracker(exchange).track(work, means)
        else:
            work.commit(share=clip / work.norm if work.norm > clip else 1)
        exact = sum(self.request.specs[position].size for position in sparse)
        if (gain := exchange.step_gain(range(len(means)), exact=exact)) > 1:
            self._runtime.note_rate(noise.CORRECTED_NOTE)
        return [np.array(gain, np.float32), inflations, *means, *gathered]

    def _gather(self, position: int, gradient: tuple[tf.Tensor, tf.Tensor]) -> list[np.ndarray]:
        group = self._peers.group
        spec = self._peers.keys.settled(self.request.specs[position], self._weights[position])
        values, indices = gather_sum(self._runtime, group, spec, gradient)
        return [values if self.request.summed else values / np.float32(group.size), indices]
