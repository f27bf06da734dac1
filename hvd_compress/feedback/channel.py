"""One tensor's way through a step. With g its gradient, e its residual and Q the codec:

momentum   m = mu m + g, and go on with g + mu m
feedback   send Q(g + c e); e = g + c e - what was sent
decay      u = mu u + wd w, and add mu u + wd w to the mean

The carry c is 1 unless the loss scale or, for corrected feedback, the learning rate has moved.
"""

from __future__ import annotations

from ..kernels import Array, Kernels
from ..options import Options
from ..state import TensorState
from .spec import TensorSpec


class Channel:
    """`open` readies a gradient for coding. Then the step either `commit`s or `discard`s."""

    def __init__(
        self, spec: TensorSpec, state: TensorState, options: Options, kernels: Kernels
    ) -> None:
        self.spec, self.state, self._options, self._kernels = spec, state, options, kernels
        #: Whether the plan in force feeds this tensor's error back.
        self.feeds_back = False
        # What `open` leaves for the codec. `x` may be `out`, which is free once x is encoded.
        self.x: Array = None
        self.out: Array = None
        self.residual: Array = None
        self.carry = 1.0
        # New momentum and warm-start factors wait here until the step proves finite.
        self.pending: dict[str, Array] = {}
        self._unit = 1.0

    def adopt(self) -> None:
        """Move the state to where this back end keeps arrays."""
        state, adopt = self.state, self._kernels.adopt
        state.arrays = {name: adopt(array) for name, array in state.arrays.items()}
        state.shards = {offset: adopt(piece) for offset, piece in state.shards.items()}

    def serve(self, pieces: dict[int, int]) -> None:
        """Keep second residuals only for these pieces, given as offset: length.

        Any other goes into the first residual, times the ranks that will average it.
        """
        shards = self.state.shards
        for offset in [at for at, piece in shards.items() if pieces.get(at) != len(piece)]:
            piece = shards.pop(offset)
            self._array("residual")[offset : offset + len(piece)] += self.state.ranks * piece

    def shard(self, offset: int, length: int) -> Array | None:
        """The second residual of a piece that this rank serves, if feedback is on."""
        if self.residual is None:
            return None
        if offset not in self.state.shards:
            self.state.shards[offset] = self._kernels.zeros(length)
        return self.state.shards[offset]

    def open(self, x: Array, out: Array, scale: float, rate: float) -> None:
        state, mu = self.state, self._options.momentum
        if mu:
            before = self._array("momentum")
            if "momentum" not in self.pending:
                self.pending["momentum"] = self._kernels.empty(len(x))
            keep = mu * scale / state.scale
            self._kernels.nesterov(x, 1, before, keep, mu, 0, self.pending["momentum"], out)
            x = out
        self.residual, self._unit = None, state.unit
        # At a learning rate of zero whatever is sent is lost, so the residual stays as it is.
        if rate and (self.feeds_back or "residual" in state.arrays):
            self._unit = rate / scale
            self.carry = state.unit / self._unit
            if self.feeds_back:
                self.residual = self._array("residual")
            else:  # An earlier plan left a residual: send it now.
                left = state.arrays.pop("residual")
                self._kernels.accumulate(x, left, self.carry)
                x = left
        self.x, self.out = x, out

    def decay(self, weights: Array, coefficient: float, scale: float) -> None:
        """Add weight decay to the mean, at the loss scale. Only for a finite step."""
        mu = self._options.momentum
        if mu:
            u = self._array("decay")
            self._kernels.nesterov(weights, coefficient, u, mu, mu, scale, u, self.out)
        else:
            self.out += weights * (coefficient * scale)

    def commit(self, step: int, scale: float, rank: int, ranks: int) -> None:
        state = self.state
        state.step, state.rank, state.ranks = step, rank, ranks
        state.scale, state.unit = scale, self._unit
        for name in self.pending:
            self.pending[name], state.arrays[name] = state.arrays.get(name), self.pending[name]
        self.x = self.out = None

    def discard(self) -> None:
        """Forget a step that was not finite. Restoring the residuals would take a copy of them."""
        if self.residual is not None:
            for array in (self.residual, *self.state.shards.values()):
                array[:] = 0
        self.x = self.out = None

    def _array(self, name: str) -> Array:
        if name not in self.state.arrays:
            self.state.arrays[name] = self._kernels.zeros(self.spec.size)
        return self.state.arrays[name]
