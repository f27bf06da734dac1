"""The two-level exchange: average exactly inside each host, and compress only between hosts.

Each of a host's ranks gets one part of the bucket from all of them, and averages it. Another
reducer then runs on that part among its column, which is the rank with the same part on each host.
Last, each rank gives the result to the others on its host. Where it can, it gives them the payloads
that it has received, which are far smaller, and all decode those.

Every round is an alltoall of the whole group in which most splits are empty. So it needs no
process sets, and a group that names its peers sends nothing to the other ranks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..codecs import Bucket
from ..kernels import WIDTHS, Array, Finite, Kernels, Table, Tensors
from ..state import Arenas
from ..transport.group import Collective, Group, Rounds, splits_of
from ..transport.topology import Topology
from .base import BucketPlan, Mean, Reducer, StepNotes
from .flat import FLAT_REDUCERS, count_rounds, last_payloads

# A rank with nothing to send gives itself this many bytes, since Horovod refuses empty tensors.
_TOKEN_BYTES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class TwoLevelPlan(BucketPlan):
    """Its own pieces are those of all parts, as the plain values that move inside a host."""

    topology: Topology
    #: For each column, how its part is sent between hosts, or None if it has no values.
    parts: Sequence[BucketPlan | None]
    #: For each rank of this host, the bytes of the payload that it gets. None is empty.
    rooms: Sequence[int]
    #: The size of the parts' last payloads, if the host's ranks get those and not values, or 0.
    shared_bytes: int

    @property
    def between_hosts(self) -> str:
        return next(part.exchange for part in self.parts if part)


class _Scatter(Collective):
    """Its buffers exist only from their first use until `run` ends.

    Kept from step to step, they would take twice the gradients' memory.
    """

    def __init__(
        self, group: Group, kernels: Kernels, name: str, splits: tuple[list[int], list[int]]
    ) -> None:
        self.group, self.kind, self.name, self._kernels = group, "alltoall", name, kernels
        self.splits, self.lasting, self._size = splits, False, sum(splits[0])
        self._data: Array | None = None

    @property
    def data(self) -> Array:
        if self._data is None:  # The padding between pieces is averaged, but never read.
            self._data = self._kernels.empty(self._size, "uint8")
        return self._data

    def run(self) -> Rounds[Array]:
        try:
            return (yield self)
        finally:
            self._data = None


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
        self.tensors.borrow_scales(arenas.tensors, self.host_pieces.indices)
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
        self._dtype = plan.codec.wire_dtype
        self._values = kernels.zeros(plan.rooms[place] // WIDTHS[self._dtype])
        rooms, own = dict(zip(host, plan.rooms)), dict.fromkeys(host, plan.rooms[place])
        self._scatter = _Scatter(group, kernels, f"{name}.scatter", splits_of(group, rooms, own))
        self._part: _Part | None = None
        token = {me: _TOKEN_BYTES}
        if place < len(plan.parts) and (part := plan.parts[place]):
            column = _Column(topology.columns[place], me)
            self._part = _Part(part, self._views(plan, place), column, kernels, arenas)
            self.host_pieces, self.shard_pieces = self._part.host_pieces, self._part.shard_pieces
            self._between = [
                self._across(f"{name}.between.{number}", column, inner)
                for number, inner in enumerate(self._part.reducer.collectives)
            ]
        else:
            self._between = [
                self._to_each(f"{name}.between.{number}", token, token)
                for number in range(count_rounds(plan.between_hosts, len(topology.hosts)))
            ]
        if plan.shared_bytes:
            self._share = self._share_payloads(f"{name}.share", host)
        else:
            self._share = self._to_each(f"{name}.share", own, rooms)
            self._share.lasting = False
            if self._dtype == "float32":
                self._share.data = kernels.bitcast(self._values, "uint8")
        self.collectives = [self._scatter, *self._between, self._share]

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        self._codec.encode_bucket(self.bucket, self._scatter.data)
        self._average((yield from self._scatter.run()))
        if self._part:
            yield from self._reduce_part(self._part, notes)
        else:
            for collective in self._between:
                _ = yield collective
        shared = yield self._share
        if self.plan.shared_bytes:
            return lambda: self._decode_parts(shared)
        return self._mean(self.bucket, shared.reshape(1, -1))

    def _to_each(
        self, name: str, sends: Mapping[int, int], receives: Mapping[int, int]
    ) -> Collective:
        """It sends the same bytes to each of its peers."""
        data = self._kernels.zeros(max(sends.values()), "uint8")
        splits = splits_of(self._group, sends, receives)
        return Collective(self._group, "alltoall", name, data, splits, same=True)

    def _across(self, name: str, column: _Column, inner: Collective) -> Collective:
        """The column's collective, as one of the whole group."""
        sizes = dict.fromkeys(column.ranks, inner.bytes_received // column.size)
        splits, same = splits_of(self._group, sizes, sizes), inner.kind == "allgather"
        return Collective(self._group, "alltoall", name, inner.data, splits, same)

    def _share_payloads(self, name: str, host: Sequence[int]) -> Collective:
        me, hosts = self._group.rank, len(self.plan.topology.hosts)
        parts = {rank: part for rank, part in zip(host, self.plan.parts) if part}
        shapes = {rank: last_payloads(part, hosts) for rank, part in parts.items()}
        sizes = {rank: rows * length for rank, (rows, length) in shapes.items()}
        sends = dict.fromkeys(host, sizes[me]) if me in parts else {me: _TOKEN_BYTES}
        share = self._to_each(name, sends, {**sizes, me: sends[me]})
        #: Each part, with the place and the rows of its payloads among those that are shared.
        self._shared = []
        for rank, part in parts.items():
            table = Table(self._arenas.tensors, part.pieces, stage=int(part.exchange == "sharded"))
            bucket = Bucket(self._kernels, table, part.contexts)
            self._shared.append((part.codec, bucket, share.messages[1][rank], shapes[rank][0]))
        return share

    def _decode_parts(self, shared: Array) -> Finite:
        finite: Finite = True
        for codec, bucket, span, rows in self._shared:
            bucket.finite = finite
            codec.decode_bucket(bucket, shared[span].reshape(rows, -1))
            finite = bucket.finite
        return finite

    def _views(self, plan: TwoLevelPlan, place: int) -> list[Array]:
        """The values of each piece of this rank's part."""
        starts = plan.pieces["start"] - sum(plan.rooms[:place])
        rows = np.flatnonzero((starts >= 0) & (starts < plan.rooms[place]))
        spans = zip(
            (starts[rows] // WIDTHS[self._dtype]).tolist(), plan.pieces["size"][rows].tolist()
        )
        return [self._values[start : start + size] for start, size in spans]

    def _average(self, received: Array) -> None:
        """A smaller host counts for less. No weight is above 1, so none makes a value overflow."""
        values, dtype = self._values, self._dtype
        self._kernels.mean(dtype, received.reshape(-1, WIDTHS[dtype] * len(values)), 0, values)
        if self._weight != 1:
            values *= self._weight

    def _reduce_part(self, part: _Part, notes: StepNotes) -> Rounds[None]:
        """Leave the mean over the hosts in the message to this host's ranks.

        Whether it is finite shows when they decode that.
        """
        part.open()
        own = StepNotes(errors=None if notes.errors is None else {})
        rounds = part.reducer.reduce(own)
        try:
            next(rounds)
            for collective in self._between:
                rounds.send(received := (yield collective))
        except StopIteration as end:
            write = end.value
        if self.plan.shared_bytes:
            self._share.data = received
            if self.plan.between_hosts == "gather" and part.host_pieces.pieces["width"].any():
                part.tensors.unbind("mean")
                write()  # This only gives the untouched rows back to their residuals.
        else:
            write()
            if self._dtype != "float32":
                self._kernels.narrow(self._dtype, self._values, self._share.data)
        part.report(own, notes)
