"""An exchange's view of the state: the arrays that its kernels use, and what a step does to them.

With g a tensor's gradient, e its residual, w its weight and Q the codec, a step computes

    momentum   m = mu m + g, and goes on with g + mu m
    feedback   sends Q(g + c e), and e = g + c e - what was sent
    decay      u = mu u + wd w, and adds mu u + wd w to the mean

The residual scale c is 1 unless the loss scale or, for corrected feedback, the rate has moved.
With two levels, feedback is on the host's mean, and each rank keeps e for its parts of that.

The arrays of one kind are made together, as views of one arena. They never move after that, since
the tables hold their addresses: a new plan, or a second exchange of them, copies nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from ..kernels import Array, Kernels, Table, Tensors
from ..transport.topology import Levels
from .backup import Backup
from .habits import Habits
from .spec import TensorSpec
from .store import Store, TensorState

# Residuals of up to this many values in all are copied in well under a millisecond.
_FEW_VALUES = 1 << 20


class Arenas:
    """Its loops over all tensors make no calls, so that a step's cost for each stays small."""

    def __init__(
        self,
        store: Store,
        specs: Sequence[TensorSpec],
        kernels: Kernels,
        mu: float,
        levels: Levels | None = None,
    ) -> None:
        self.tensors = Tensors([spec.size for spec in specs])
        self.tensors.mu = mu
        self._store, self._keys, self._kernels = store, [spec.key for spec in specs], kernels
        self._levels = levels
        self._copied = {index for index, spec in enumerate(specs) if spec.copied}
        #: The tensors whose residuals take no part in the step that is open.
        self.resting: set[int] = set()
        self._identity = object()  # The states must not keep these arenas alive.
        self.states: list[TensorState] = []
        #: Tensors that this rank sends exactly, but that have a residual that an earlier plan left.
        self._leftovers: list[int] = []
        self.habits = Habits()
        self.digest: int | None = None
        self._backup: Backup | None = None
        self._values = 0  # of all residuals
        self._units: list[float] = []  # that the residuals will be in once it is committed
        self._complete = False  # whether the table lacks none of the states' arrays

    def progress(self, rank: int, ranks: int) -> tuple[int, bool]:
        """The finite steps so far, and whether the state is this rank's own."""
        states = [self._store.tensors[key] for key in self._keys]
        owners = {(state.rank, state.ranks) for state in states if state.ranks}
        return max([state.step for state in states], default=0), owners <= {(rank, ranks)}

    def is_fitted(self) -> bool:
        """Whether no state was loaded, or used by another exchange, since `fit`."""
        tensors = self._store.tensors
        return {tensors[key].fitted_by for key in self._keys} <= {self._identity}

    def fit(
        self, feeds_back: Sequence[bool], shards: Sequence[Table], parts: Sequence[Table]
    ) -> None:
        """Give the states what a plan needs: residuals of tensors, and of these tables' pieces."""
        self.states = states = [self._store.tensors[key] for key in self._keys]
        adopt = self._kernels.adopt
        self.habits = next((s.habits for s in states if s.habits != Habits()), Habits())
        for state in states:
            state.habits = self.habits
            state.arrays = {name: adopt(array) for name, array in state.arrays.items()}
            state.fitted_by, state.next_momentum = self._identity, None
        self._fit_pieces("shard", shards)
        self._fit_pieces("part", parts)
        for state in states:
            if state.levels not in (None, self._levels):  # Only its old column held this factor.
                state.arrays.pop("factor", None)
            state.levels = self._levels
        self._provide("residual", [index for index, fed in enumerate(feeds_back) if fed])
        self._leftovers = [
            i for i, fed in enumerate(feeds_back) if not fed and "residual" in states[i].arrays
        ]
        if self.tensors.mu:
            self._provide("momentum", range(len(states)))
            for state, array in zip(states, self._kernels.arena(self.tensors.sizes)):
                state.next_momentum = array
        self._values = sum(len(array) for state in states for array in state.residuals())
        self._complete, self._backup, self.digest = False, None, None

    def learnt_digest(self) -> int:
        """It is worked out again only if `digest` has been cleared, or the states have changed."""
        if not self.is_fitted():
            return self._store.learnt_digest(self._keys)
        if self.digest is None:
            self.digest = self._store.learnt_digest(self._keys)
        return self.digest

    def unlearn(self) -> None:
        self._store.unlearn(self._keys)

    def assume_scale(self, scale: float) -> None:
        """Take state of an unknown loss scale to be in this one, so that it is never enlarged."""
        for state in self.states:
            if not state.knows_scale:
                state.residual_unit, state.scale = state.residual_unit / scale, scale
                state.knows_scale = True

    def open(self, step: int, scale: float, rates: Sequence[float] | None, amplify: bool) -> None:
        """Set the table's numbers for a step.

        Unless `amplify`, a falling learning rate does not make the residuals larger.
        """
        if not self._complete:
            self._bind_state()
        tensors, states = self.tensors, self.states
        tensors.step, tensors.loss_scale = step, scale
        self.resting = set()
        if tensors.squares is not None:
            tensors.squares[:] = 0
        units = np.full(len(states), 1 / scale) if rates is None else np.array(rates) / scale
        scales = np.array([state.scale for state in states])
        ratios = np.array([state.residual_unit for state in states]) / np.where(units, units, 1)
        tensors.rows["residual_scale"] = ratios if amplify else np.minimum(ratios, scale / scales)
        tensors.rows["momentum_scale"] = tensors.mu * scale / scales
        if not units.all():  # At a learning rate of zero, whatever is sent would be lost.
            self._withhold(np.flatnonzero(units == 0).tolist(), "residual")
        self._units = units.tolist()

    def back_up(self, always: bool) -> None:
        """Let `discard` put the residuals back, which takes as much memory again as they do.

        Where they hold only noise, zeroing them loses no gradient. So unless `always`, a large
        model is spared the copy until its loop has dropped a batch.
        """
        wanted = always or self.habits.drops or self._values <= _FEW_VALUES
        if wanted and self._values and self._backup is None:
            owned = [(i, a) for i, s in enumerate(self.states) for a in s.residuals() if len(a)]
            self._backup = Backup(owned, self._kernels)
        if self._backup:
            self._backup.take()

    def earlier_residuals(self, indices: Collection[int]) -> dict[int, Array]:
        """What `discard` would put in these tensors' residuals, by the ids of those."""
        changed = [a for i in set(indices) - self.resting for a in self.states[i].residuals()]
        copies = self._backup.copies() if self._backup else {}
        return {id(a): copies.get(id(a), np.broadcast_to(np.float32(0), len(a))) for a in changed}

    def freeze(self, indices: Sequence[int]) -> None:
        """Keep these tensors' state out of the step that is open."""
        if indices:
            self._withhold(indices, "residual", "momentum", "next_momentum")

    def bind_decay(
        self, indices: Sequence[int], weights: Sequence[Array], rates: Sequence[float]
    ) -> None:
        tensors = self.tensors
        tensors.bind("weight", indices, weights)
        if tensors.mu:
            self._provide("decay", indices)
            tensors.bind("decay", indices, [self.states[i].arrays["decay"] for i in indices])
        # Decay's own momentum is kept without the loss scale.
        gain = 1 if tensors.mu else tensors.loss_scale
        tensors.rows["decay_rate"][list(indices)] = np.array(rates) * gain

    def warm_factor(self, index: int) -> Array | None:
        return self.states[index].arrays.get("factor")

    def postponed(self) -> dict[int, Array]:
        states = enumerate(self.states)
        return {i: state.arrays["postponed"] for i, state in states if "postponed" in state.arrays}

    def postpone(self, means: Mapping[int, Array | None]) -> None:
        """None stands for a mean that has been delivered."""
        for index, mean in means.items():
            if mean is None:
                del self.states[index].arrays["postponed"]
            else:
                self.states[index].arrays["postponed"] = self._kernels.adopt(mean)

    def commit(self, factors: dict[int, Array], rank: int, ranks: int) -> None:
        tensors, states = self.tensors, self.states
        step, scale = tensors.step + 1, tensors.loss_scale
        rows = zip(states, self._units, tensors.arrays["residual"], tensors.arrays["next_momentum"])
        resting = self.resting
        for index, (state, unit, residual, momentum) in enumerate(rows):
            state.step, state.rank, state.ranks = step, rank, ranks
            if residual is not None or (state.pieces["part"] and index not in resting):
                state.residual_unit = unit
            if momentum is not None:
                state.arrays["momentum"], state.next_momentum = momentum, state.arrays["momentum"]
            if momentum is not None or not tensors.mu:
                state.scale = scale
        tensors.swap("momentum", "next_momentum")
        for index, factor in factors.items():
            if index not in resting:
                states[index].arrays["factor"] = factor
        for index in [i for i in self._leftovers if tensors.arrays["residual"][i] is not None]:
            self._values -= len(states[index].arrays.pop("residual"))
            self._leftovers.remove(index)
            self._complete, self._backup = False, None

    def shrink(self, factor: float) -> None:
        """Multiply the residuals and the momentum, by a change of their units."""
        for index, state in enumerate(self.states):
            if index not in self.resting and index not in self._copied:  # Copies must stay equal.
                state.residual_unit *= factor if state.residuals() else 1
                state.scale /= factor

    def forget(self, keys: Sequence[str] = ()) -> None:
        """Between steps: zero all that earlier gradients have left of these tensors, or of all."""
        self._kernels.follow()
        for state in map(self._store.tensors.__getitem__, keys or self._keys):
            state.habits.clipped_norm = state.habits.spike_steps = 0
            for name, array in state.own_items():
                if name != "factor":
                    array[:] = 0

    def count_step(self) -> None:
        """Count a step that this rank has aborted, and others have committed."""
        for state in self.states:
            state.step = self.tensors.step + 1

    def discard(self, indices: Collection[int]) -> None:
        """Leave nothing of the open step in these tensors' residuals."""
        changed = set(indices) - self.resting
        if self._backup:
            self._backup.restore(changed)
        else:
            for index in changed:
                for array in self.states[index].residuals():
                    array[:] = 0

    def _fit_pieces(self, kind: str, tables: Sequence[Table]) -> None:
        """Bind a residual of this kind to each piece of the tables."""
        states, adopt = self.states, self._kernels.adopt
        wanted: list[dict[int, int]] = [{} for _ in states]
        for table in tables:
            for index, offset, size in table.pieces[["tensor", "offset", "size"]].tolist():
                wanted[index][offset] = size
        for index, (state, sizes) in enumerate(zip(states, wanted)):
            held, state.pieces[kind] = state.pieces[kind], {}
            for offset, piece in held.items():
                if sizes.get(offset) == len(piece) and state.levels == self._levels:
                    state.pieces[kind][offset] = adopt(piece)
                else:  # It goes into the whole residual, which all ranks average.
                    self._provide("residual", [index])
                    whole = state.arrays["residual"][offset : offset + len(piece)]
                    whole += state.weight(kind) * adopt(piece)
        new = [
            (state.pieces[kind], offset, size)
            for state, sizes in zip(states, wanted)
            for offset, size in sizes.items()
            if offset not in state.pieces[kind]
        ]
        for (held, offset, _), array in zip(new, self._kernels.arena([n for _, _, n in new])):
            held[offset] = array
        for table in tables:
            places = table.pieces[["tensor", "offset"]].tolist()
            table.bind_second_residuals([states[index].pieces[kind][at] for index, at in places])

    def _provide(self, kind: str, indices: Iterable[int]) -> None:
        lacking = [self.states[i] for i in indices if kind not in self.states[i].arrays]
        if lacking:
            for state, array in zip(lacking, self._kernels.arena([s.size for s in lacking])):
                state.arrays[kind] = array

    def _bind_state(self) -> None:
        tensors, states = self.tensors, self.states
        tensors.unbind("residual", "momentum", "next_momentum")
        fed = [index for index, state in enumerate(states) if "residual" in state.arrays]
        tensors.bind("residual", fed, [states[index].arrays["residual"] for index in fed])
        if tensors.mu:
            everyone = range(len(states))
            tensors.bind("momentum", everyone, [state.arrays["momentum"] for state in states])
            spares = [s.next_momentum for s in states if s.next_momentum is not None]
            tensors.bind("next_momentum", everyone, spares)
        self._complete = True

    def _withhold(self, indices: Sequence[int], *columns: str) -> None:
        self.tensors.unbind(*columns, indices=indices)
        self.resting.update(indices)
        self._complete = False
