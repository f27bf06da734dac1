"""The two-level exchange: average exactly inside each host, and compress only between hosts.

Each of a host's ranks gets one part of the bucket from all of them, and averages it. Another
reducer then runs on that part among its column, which is the rank with the same part on each host.
Last, each rank gives the result to the others on its host.

Every round is an alltoall of the whole group in which most splits are empty. So it needs no
process sets, and takes its turn among other collectives as a flat exchange does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..kernels import Array, Kernels, Table, Tensors
from ..state import Arenas
from ..transport.group import Collective, Group, Rounds
from ..transport.topology import Topology
from .base import BucketPlan, Mean, Reducer, StepNotes
from .flat import FLAT_REDUCERS, count_rounds

# A rank with nothing to send gives itself this many bytes, since Horovod refuses empty tensors.
_TOKEN_BYTES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class TwoLevelPlan(BucketPlan):
    """Its own pieces are those of all parts, as the float32 values that move inside a host."""

    topology: Topology
    #: For each column, how its part is sent between hosts, or None if it has no values.
    parts: Sequence[BucketPlan | None]
    #: For each rank of this host, the bytes of the payload that it gets. None is empty.
    rooms: Sequence[int]

    @property
    def between_hosts(self) -> str:
        return next(part.exchange for part in self.parts if part)


class _Alltoall(Collective):
    """An uneven alltoall whose buffers exist only from their first use until `run` ends.

    Kept from step to step, those inside a host would take four times the gradients' memory.
    """

    def __init__(
        self,
        group: Group,
        kernels: Kernels,
        name: str,
        sends: Mapping[int, int],
        receives: Mapping[int, int],
    ) -> None:
        self.group, self.kind, self.name, self._kernels = group, "alltoall", name, kernels
        ranks = range(group.size)
        self.splits = [sends.get(r, 0) for r in ranks], [receives.get(r, 0) for r in ranks]
        self._size = sum(sends.values())
        self._data: Array | None = None

    @property
    def data(self) -> Array:
        if self._data is None:
            self._data = self._kernels.zeros(self._size, "uint8")
        return self._data

    def repeat(self, message: Array) -> None:
        """Fill the buffer with as many copies as fit."""
        # A step that was dropped may have left the group a cache of the old buffer.
        self._data, self.cache = self._kernels.empty(self._size, "uint8"), None
        self._data.reshape(-1, len(message))[:] = message

    def run(self) -> Rounds[Array]:
        try:
            return (yield self)
        finally:
            self._data = self.cache = None


class _Column(Group):
    """What a reducer must know of the ranks that it runs among. It moves no bytes itself."""

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        self.ranks, self.rank, self.size = ranks, ranks.index(own), len(ranks)


class _Part:
    """The host's mean of this rank's pieces, each as a tensor of its own, and their reducer."""

    def __init__(
        self, plan: BucketPlan, values: list[Array], column: Group, kernels: Kernels, arenas: Arenas
    ) -> None:
        self._arenas, self.host_pieces = arenas, Table(arenas.tensors, plan.pieces)
        self.tensors = Tensors([len(piece) for piece in values])
        self.tensors.bind("gradient", range(len(values)), values)
        pieces = plan.pieces.copy()
        pieces["tensor"], pieces["offset"] = range(len(values)), 0
        own = dataclasses.replace(plan, pieces=pieces)
        self.reducer = FLAT_REDUCERS[plan.exchange](own, column, kernels, self, "")
        inner = self.reducer.shard_pieces
        rows = None if inner is None else plan.pieces[inner.indices]
        self.shard_pieces = None if rows is None else Table(arenas.tensors, rows)
        self._bound: Sequence[Array | None] = ()
        self._resting: set[int] = set()

    def warm_factor(self, index: int) -> Array | None:
        return self._arenas.warm_factor(self.host_pieces.indices[index])

    def open(self) -> None:
        """Take this step's numbers and residuals from the whole tensors."""
        tensors, whole, indices = self.tensors, self._arenas.tensors, self.host_pieces.indices
        tensors.step, tensors.feedback_rate = whole.step, whole.feedback_rate
        tensors.rows["residual_scale"] = whole.rows["residual_scale"][indices]
        residuals, resting = self.host_pieces.second_residuals, self._arenas.resting
        if residuals is self._bound and resting == self._resting:
            return
        self._bound, self._resting = residuals, resting.copy()
        fed = {
            row: residual
            for row, residual in enumerate(residuals)
            if residual is not None and indices[row] not in resting
        }
        tensors.unbind("residual")
        tensors.bind("residual", list(fed), list(fed.values()))
        if (inner := self.reducer.shard_pieces) is not None and self.shard_pieces is not None:
            inner.second_residuals = self.shard_pieces.second_residuals
            inner.second_addresses = self.shard_pieces.second_addresses

    def report(self, own: StepNotes, notes: StepNotes) -> None:
        """Turn notes on pieces into notes on their tensors."""
        indices = self.host_pieces.indices
        notes.factors.update({indices[row]: factor for row, factor in own.factors.items()})
        if notes.errors is not None and own.errors is not None:
            notes.errors.update({indices[row]: squares for row, squares in own.errors.items()})


class TwoLevelReducer(Reducer):
    plan: TwoLevelPlan
    _arenas: Arenas

    def _prepare(self, name: str) -> None:
        plan, group, kernels, arenas = self.plan, self._group, self._kernels, self._arenas
        topology, me = plan.topology, group.rank
        host = topology.host_of(me)
        place = host.index(me)
        self._weight = len(host) / max(map(len, topology.hosts))
        self._values = kernels.zeros(plan.rooms[place] // 4)
        self._part: _Part | None = None
        sizes = [{me: _TOKEN_BYTES}] * count_rounds(plan.between_hosts, len(topology.hosts))
        if place < len(plan.parts) and (part := plan.parts[place]):
            column = _Column(topology.columns[place], me)
            self._part = _Part(part, self._views(plan, place), column, kernels, arenas)
            self.host_pieces, self.shard_pieces = self._part.host_pieces, self._part.shard_pieces
            sizes = [
                dict.fromkeys(
                    column.ranks, len(c.data) // (1 if c.kind == "allgather" else column.size)
                )
                for c in self._part.reducer.collectives
            ]
        rooms, own = dict(zip(host, plan.rooms)), dict.fromkeys(host, plan.rooms[place])
        self._scatter = _Alltoall(group, kernels, f"{name}.scatter", rooms, own)
        self._between = [
            _Alltoall(group, kernels, f"{name}.between.{number}", size, size)
            for number, size in enumerate(sizes)
        ]
        self._share = _Alltoall(group, kernels, f"{name}.share", own, rooms)
        self.collectives = [self._scatter, *self._between, self._share]

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        self._encode(notes, self._scatter.data)
        self._average((yield from self._scatter.run()))
        if self._part:
            yield from self._reduce_part(self._part, notes)
        else:
            for collective in self._between:
                yield from collective.run()
        self._share.repeat(self._kernels.bitcast(self._values, "uint8"))
        return self._mean(self.bucket, (yield from self._share.run()).reshape(1, -1))

    def _views(self, plan: TwoLevelPlan, place: int) -> list[Array]:
        """The values of each piece of this rank's part."""
        starts = plan.pieces["start"] - sum(plan.rooms[:place])
        rows = np.flatnonzero((starts >= 0) & (starts < plan.rooms[place]))
        spans = zip((starts[rows] // 4).tolist(), plan.pieces["size"][rows].tolist())
        return [self._values[start : start + size] for start, size in spans]

    def _average(self, received: Array) -> None:
        """A smaller host counts for less. No weight is above 1, so none makes a value overflow."""
        values = self._values
        self._kernels.mean("float32", received.reshape(-1, 4 * len(values)), 0, values)
        if self._weight != 1:
            values *= self._weight

    def _reduce_part(self, part: _Part, notes: StepNotes) -> Rounds[None]:
        """Leave the mean over the hosts in the place of this host's own.

        Whether it is finite shows in its values, which all ranks look at in the end.
        """
        part.open()
        own = StepNotes(errors=None if notes.errors is None else {})
        rounds = part.reducer.reduce(own)
        try:
            message = next(rounds)
            for collective in self._between:
                collective.repeat(message.data)
                message = rounds.send((yield from collective.run()))
        except StopIteration as end:
            end.value()
        part.report(own, notes)
