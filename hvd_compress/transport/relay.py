"""An allgather of messages from rank to rank, in which each rank's bytes reach a host only once.

They cross to the rank of the same column on each other host, which passes them on. A rank that is
in no column, since its host is larger than another, first hands them to one that is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..kernels import Array, Kernels
from .group import Collective, Group, Rounds, T, splits_of
from .topology import Topology


def relays(group: Group, topology: Topology) -> bool:
    """Whether this group's allgathers are relayed. A framework's own are rings, and need not be."""
    return group.names_peers and 1 < len(topology.hosts) < group.size


class Routes:
    """The collectives that really travel for those of a step."""

    def __init__(self, group: Group, kernels: Kernels, topology: Topology) -> None:
        self._kernels, self._topology, self._relayed = kernels, topology, relays(group, topology)
        self._relays: dict[Collective, _Relay] = {}

    def add(self, collectives: Sequence[Collective]) -> list[Collective]:
        travelling = []
        for collective in collectives:
            if self._relayed and collective.kind == "allgather":
                self._relays[collective] = relay = _Relay(collective, self._kernels, self._topology)
                travelling += relay.collectives
            else:
                travelling.append(collective)
        return travelling

    def run(self, collective: Collective, fill: Callable[[], None] = lambda: None) -> Rounds[Array]:
        """`fill` writes the collective's data, each time that this rank is about to send them."""
        if relay := self._relays.get(collective):
            return (yield from relay.run(fill))
        fill()
        return (yield collective)

    def route(self, rounds: Rounds[T]) -> Rounds[T]:
        try:
            collective = next(rounds)
            while True:
                collective = rounds.send((yield from self.run(collective)))
        except StopIteration as end:
            result: T = end.value
            return result


class _Relay:
    def __init__(self, gather: Collective, kernels: Kernels, topology: Topology) -> None:
        self._gather, self._size = gather, len(gather.data)
        group, me, width = gather.group, gather.group.rank, len(topology.columns)
        on_host = isinstance(gather.data, np.ndarray)
        host = topology.host_of(me)
        # For each rank of a column, the ranks whose rows it has before and after the crossing.
        carried = {own[at]: own[at::width] for own in topology.hosts for at in range(width)}
        crossed = {
            host[at]: [rank for member in column for rank in carried[member]]
            for at, column in enumerate(topology.columns)
        }
        gateway = host[host.index(me) % width]
        inside = gateway == me
        column = topology.columns[host.index(me)] if inside else [me]
        alone = {me: [me]}
        # Each round has the ranks that this one sends its rows to, and the rows that each brings.
        rounds: list[tuple[Sequence[int], Mapping[int, Sequence[int]]]] = [
            ([me, gateway], {rank: [rank] for rank in carried.get(me, [me])}),
            (column, {rank: carried[rank] for rank in column} if inside else alone),
            (host if inside else [], crossed),
        ]
        self.collectives: list[Collective] = []
        #: This rank's place among the rows that it sends in each round.
        self._places: list[int] = []
        held = [me]
        for number, (targets, sources) in enumerate(rounds):
            if number == 0 and len(carried) == group.size:
                continue
            size = self._size * len(held)
            receives = {rank: self._size * len(rows) for rank, rows in sources.items()}
            splits = splits_of(group, dict.fromkeys(targets, size), receives)
            data, name = (
                (np if on_host else kernels).zeros(size, "uint8"),
                f"{gather.name}.{number}",
            )
            how = {"same": True, "roll_call": gather.roll_call}
            self.collectives.append(Collective(group, "alltoall", name, data, splits, **how))
            self._places.append(held.index(me))
            held = [rank for source in sorted(sources) for rank in sources[source]]
        self._order = np.argsort(held) if on_host else kernels.adopt(np.argsort(held))

    def run(self, fill: Callable[[], None]) -> Rounds[Array]:
        received = self.collectives[0].data
        for collective, place in zip(self.collectives, self._places):
            fill()
            collective.data = received
            received.reshape(-1, self._size)[place] = self._gather.data
            received = yield collective
        return received.reshape(-1, self._size)[self._order].reshape(-1)
