"""Many ranks of the real core in one process, a thread each."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from hvd_compress import Compressor
from hvd_compress.exchange import Exchange, Outcome, StepContext
from hvd_compress.kernels import Kernels
from hvd_compress.kernels.arrays import to_host
from hvd_compress.state import TensorSpec
from hvd_compress.transport.group import Collective, Group, Progress

_PATIENCE_SECONDS = 20


class World:
    """Matches collectives by name as Horovod does or, if `ordered`, by their order.

    `hosts` has the number of each rank's host. Without it they share one. With `names_peers`, an
    alltoall waits only for the ranks that send something to this one.
    """

    def __init__(
        self,
        size: int,
        ordered: bool = False,
        elastic: bool = False,
        hosts: Sequence[int] = (),
        names_peers: bool = False,
        progress: Progress = Progress.THREAD,
    ) -> None:
        self.names_peers, self.progress = names_peers, progress
        self.hosts = hosts or [0] * size
        self.size, self.ordered, self.elastic = size, ordered, elastic
        self.changed = threading.Condition()
        self.posted: dict[Any, dict[int, tuple[Collective, np.ndarray]]] = {}
        self.groups = [_Member(self, rank) for rank in range(size)]
        self._threads = ThreadPoolExecutor(size)

    def each(self, work: Callable[[int], Any]) -> list[Any]:
        """`work(rank)` on all ranks at once."""
        futures = [self._threads.submit(work, rank) for rank in range(self.size)]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]


class _Member(Group):
    def __init__(self, world: World, rank: int) -> None:
        self.rank, self.size, self.local_size = rank, world.size, 1 << 16  # One thread a rank.
        self.ordered, self.elastic = world.ordered, world.elastic
        self.names_peers, self.progress = world.names_peers, world.progress
        #: What a network would have carried away from this rank.
        self.bytes_sent = 0
        #: How much of that went to other hosts, if an allgather is a ring in rank order.
        self.bytes_to_other_hosts = 0
        self._world = world
        self._uses: collections.Counter[str] = collections.Counter()

    def host(self) -> str:
        return str(self._world.hosts[self.rank])

    def start(self, collective: Collective) -> Any:
        world, name = self._world, "" if self.ordered else collective.name
        if collective.roll_call and self.names_peers and not self.ordered:
            name = "roll call"
        self._uses[name] += 1
        slot, data = (name, self._uses[name]), to_host(collective.spread()).copy()
        copies = 1 if collective.kind == "allgather" else 1 / self.size
        even = round(len(data) * copies * (self.size - 1))
        self.bytes_sent += (
            len(data) - collective.splits[0][self.rank] if collective.splits else even
        )
        away = np.array(world.hosts) != world.hosts[self.rank]
        if collective.kind == "allgather":
            self.bytes_to_other_hosts += even * int(away[(self.rank + 1) % self.size])
        else:
            sends = collective.splits[0] if collective.splits else len(data) // self.size
            self.bytes_to_other_hosts += int((sends * away).sum())
        with world.changed:
            posts = world.posted.setdefault(slot, {})
            posts[self.rank] = collective, data
            if len(posts) == self.size:
                del world.posted[slot]
            world.changed.notify_all()
        return posts

    def result(self, handle: Any) -> Any:
        own, parts, world = handle[self.rank][0], [], self._world
        peers = own.messages[1] if self.names_peers and own.splits else range(self.size)
        with world.changed:
            if not world.changed.wait_for(lambda: handle.keys() >= set(peers), _PATIENCE_SECONDS):
                raise TimeoutError(f"rank {self.rank} waits for {list(world.posted)}")
        for collective, data in map(handle.get, peers):
            if collective.name != own.name and not (collective.roll_call and own.roll_call):
                raise RuntimeError(f"{collective.name} met {own.name}")
            if own.kind == "alltoall":
                cuts = np.cumsum(collective.splits[0])[:-1] if own.splits else self.size
                data = np.split(data, cuts)[self.rank]
            parts.append(data)
        received = np.concatenate(parts)
        return received if isinstance(own.data, np.ndarray) else own.data.new_tensor(received)


class Cluster:
    """An exchange for each of these compressors, all over the same tensors."""

    def __init__(
        self,
        compressors: Sequence[Compressor],
        specs: Sequence[TensorSpec],
        world: World | None = None,
        kernels: Kernels | None = None,
        summed: bool = False,
    ) -> None:
        self.compressors, self.world = compressors, world or World(len(compressors))

        def connect(rank: int) -> Exchange:
            runtime, group = compressors[rank]._runtime, self.world.groups[rank]
            runtime.join("in process", lambda: group)
            return Exchange(runtime, specs, group, kernels, summed)

        self.exchanges = self.world.each(connect)

    def step(
        self,
        gradients: Sequence[Sequence[Any]],
        weights: Sequence[Any] = (),
        scale: float = 1.0,
        rate: float = 1.0,
        orders: Sequence[Sequence[int]] | None = None,
    ) -> list[bool]:
        """Put the mean in the place of each rank's flat gradients. Say if each found it finite."""
        decay = self.compressors[0].get_config()["weight_decay"]

        def step(rank: int) -> bool:
            own, everyone = gradients[rank], range(len(gradients[rank]))
            work = self.exchanges[rank].start(StepContext(scale, [rate] * len(own)))
            for batch in [[index] for index in orders[rank]] if orders else [everyone]:
                work.add(batch, [own[index] for index in batch])
            if decay:
                work.decay(everyone, weights, [decay] * len(own))
            outcome = work.wait()
            work.commit()
            return outcome is Outcome.FINITE

        return self.world.each(step)
