"""A step's collectives under `torch.distributed`, as messages from rank to rank.

These need no process group of their own, and go only where a split is not empty.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import datetime
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..kernels import Array
from .group import Collective, Group, Progress
from .scheduler import THREAD_NAME
from .torch_buffers import Buffers

# Each kind of tag has a range that begins at its length, far from the small tags that scripts use.
_ROLL_TAGS, _TAGS, _TAGS_A_STEP = 2**29, 2**30, 2**18
#: How many steps, and roll calls outside a step, each process group has begun.
_steps: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class _Flight:
    peers: _Peers
    buffers: Buffers
    #: Gloo's works must be awaited once only, so flights that share some share this list.
    works: list[Any] = dataclasses.field(default_factory=list)
    sent: torch.Tensor | None = None


#: Gloo reads nothing more from a peer once a message has found its buffer gone.
_unfinished: set[_Flight] = set()


@atexit.register
def _end_waits() -> None:
    """A step that was cut short leaves threads in Gloo. Waking after Python's end, they abort."""
    threads = [thread for thread in threading.enumerate() if thread.name == THREAD_NAME]
    for thread in threads if _unfinished else ():
        thread.join(0.5)
        if thread.is_alive():
            for peers in {flight.peers for flight in _unfinished.copy()}:
                if isinstance(peers, TaggedPeers):
                    peers.hang_up()
            thread.join(1)


class _Peers(Group):
    names_peers = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._device = group, device
        self._in_job = dist.get_process_group_ranks(group)

    def result(self, handle: _Flight) -> Array:
        while handle.works:
            handle.works.pop().wait()
        _unfinished.discard(handle)
        return handle.buffers.result()

    def _flight(self, collective: Collective) -> _Flight:
        _unfinished.add(flight := _Flight(self, Buffers.of(collective, self._device)))
        return flight

    def _incoming(self, collective: Collective, flight: _Flight) -> list[tuple[torch.Tensor, int]]:
        return self._cut(flight.buffers.received, collective.messages[1])

    def _outgoing(self, collective: Collective, flight: _Flight) -> list[tuple[torch.Tensor, int]]:
        """What this rank sends to itself is copied here."""
        sent = flight.sent = flight.buffers.outgoing(collective.data)
        sends, receives = collective.messages
        if self.rank in sends:
            flight.buffers.received[receives[self.rank]] = sent[sends[self.rank]]
        return self._cut(sent, sends)

    def _cut(self, data: torch.Tensor, spans: dict[int, slice]) -> list[tuple[torch.Tensor, int]]:
        """Each rank begins with the one after it, so that all do not send to the same one."""
        peers = sorted(spans.keys() - {self.rank}, key=lambda peer: (peer - self.rank) % self.size)
        return [(data[spans[peer]], self._in_job[peer]) for peer in peers]


class TaggedPeers(_Peers):
    """Gloo matches messages by their tags, so any thread may start any round at any time.

    It sends a message only when it has heard that the receiver is ready. To spare a round that
    trip, a step announces at its start all that it has room for.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._tags: dict[Collective, int] = {}
        self._announced: dict[Collective, _Flight] = {}

    def expect(self, collectives: Sequence[Collective], codec: str) -> None:
        step = _steps[self._group] = _steps.get(self._group, 0) + 1
        # Gloo ends the process if a message is too long, so only roll calls match across codecs.
        apart = zlib.crc32(codec.encode())
        for number, collective in enumerate(collectives):
            tags, offset = (_ROLL_TAGS, 0) if collective.roll_call else (_TAGS, apart)
            place = offset + step * _TAGS_A_STEP + number % _TAGS_A_STEP
            self._tags[collective] = tags + place % tags
        self._announced = {c: self._receive(c) for c in collectives if c.lasting}

    def start(self, collective: Collective) -> _Flight:
        flight = self._announced.pop(collective, None) or self._receive(collective)
        how = self._group, self._tags[collective]
        flight.works += [dist.isend(*send, *how) for send in self._outgoing(collective, flight)]
        return flight

    def hang_up(self) -> None:
        """When a wait times out, Gloo closes the group's connections and ends all other waits."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                never = self._group.recv(
                    [torch.empty(1, device=self._device)], peer, _ROLL_TAGS - 1
                )
                never.wait(datetime.timedelta(milliseconds=1))

    def _receive(self, collective: Collective) -> _Flight:
        flight, how = self._flight(collective), (self._group, self._tags[collective])
        flight.works += [dist.irecv(*room, *how) for room in self._incoming(collective, flight)]
        return flight


class BatchedPeers(_Peers):
    """NCCL has no tags, so all ranks send in one order. The messages of a batch travel together.

    If it `queues`, waiting holds up a stream and not the host. That is a stream of our own, or the
    backward pass would wait for the other ranks.
    """

    ordered = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, queues: bool) -> None:
        super().__init__(group, device)
        self.progress = Progress.QUEUE if queues else Progress.CALLER
        self._stream = torch.cuda.Stream(device, priority=-1) if queues else None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def start(self, collective: Collective) -> _Flight:
        return self.start_together([collective])[0]

    def start_together(self, collectives: Sequence[Collective]) -> list[_Flight]:
        flights, batch = list(map(self._flight, collectives)), []
        for pair in zip(collectives, flights):
            batch += [dist.P2POp(dist.irecv, *room, self._group) for room in self._incoming(*pair)]
            batch += [dist.P2POp(dist.isend, *send, self._group) for send in self._outgoing(*pair)]
        works = dist.batch_isend_irecv(batch) if batch else []
        for flight in flights:
            flight.works = works
        return flights
