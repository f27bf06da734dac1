"""Moves a step's exchanges through their rounds without blocking, on the caller's thread."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels import Array
from .group import Collective, Handle, Rounds

# In an ordered group, how many later exchanges start before an exchange's next round.
_LAG = 2


class _Flight(NamedTuple):
    exchange: int
    collective: Collective
    handle: Handle


class Scheduler:
    """Exchanges are numbered alike on every rank, and number i yields `collectives[i]`.

    Where collectives have names, ranks may add the exchanges in different orders. In an ordered
    group each collective waits for its turn. An exchange whose own code fails still sends all its
    messages, with whatever its buffers hold, so that no rank is left waiting for it.
    """

    def __init__(self, collectives: Sequence[Sequence[Collective]], ordered: bool) -> None:
        self._collectives, self._ordered = collectives, ordered
        self._exchanges: dict[int, Rounds[Any] | None] = {}
        self._started = [0] * len(collectives)
        self._waiting: dict[int, Collective] = {}
        #: A queue for each round. Polling only their heads cannot deadlock, since every rank
        #: starts all first rounds unprompted, and each later round once the one before has ended.
        self._flying: list[collections.deque[_Flight]] = [
            collections.deque() for _ in range(max(map(len, collectives)))
        ]
        turns = [
            (i + _LAG * r, -r, i) for i, own in enumerate(collectives) for r in range(len(own))
        ]
        # The last exchange goes after all others.
        turns.sort(key=lambda turn: (turn[2] == len(collectives) - 1, turn))
        self._turns = collections.deque(index for _, _, index in turns)
        #: While this is set, only exchange 0 may start.
        self.held = False
        self.unstarted = len(self._turns)
        #: What each exchange that has ended returned, or None if it failed.
        self.arrived: collections.deque[Any] = collections.deque()
        self.wait_seconds = 0.0
        #: The first error in an exchange's own code.
        self.failure: BaseException | None = None
        #: Whether the group has failed, so that nothing more can be sent.
        self.broken = False

    @property
    def in_flight(self) -> bool:
        return any(self._flying)

    def add(self, index: int, exchange: Rounds[Any] | None) -> None:
        """Start an exchange or, for None, send its buffers as they are."""
        self._exchanges[index] = exchange
        self._resume(index, None)

    def add_missing(self, indices: range) -> None:
        for index in indices:
            if index not in self._exchanges:
                self.add(index, None)

    def silence(self, indices: range) -> None:
        """Run no more code of these exchanges."""
        self._exchanges.update({index: None for index in indices if index in self._exchanges})

    def skip(self, index: int) -> None:
        """Leave out an exchange of one round, as every other rank does."""
        self._turns.remove(index)
        self.unstarted -= 1

    def poll(self) -> None:
        for queue in self._flying:
            while queue:
                index, collective, handle = queue[0]
                with self._talking(collective):
                    if not collective.group.done(handle):
                        break
                    queue.popleft()
                    received = collective.group.result(handle)
                self._resume(index, received)

    def wait(self) -> None:
        """Give up the core until a poll may find something."""
        heads = [queue[0] for queue in self._flying if queue]
        group = heads[0].collective.group
        with self._talking(), self.waiting():
            group.idle([head.handle for head in heads if head.collective.group is group])

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.wait_seconds += time.perf_counter() - started

    @contextlib.contextmanager
    def _talking(self, collective: Collective | None = None) -> Iterator[None]:
        """A group that cannot send from a device waits for it, so that time is not coding."""
        started = time.perf_counter()
        try:
            yield
        except Exception:
            self.broken = True
            raise
        if collective is not None and not isinstance(collective.data, np.ndarray):
            self.wait_seconds += time.perf_counter() - started

    def _resume(self, index: int, received: Array | None) -> None:
        exchange, result = self._exchanges[index], None
        try:
            if exchange is not None:
                exchange.send(received)
        except StopIteration as end:
            result = end.value
        except BaseException as error:
            self.failure, self._exchanges[index] = self.failure or error, None
        own, started = self._collectives[index], self._started[index]
        if started < len(own):
            self._waiting[index] = own[started]
        else:
            self.arrived.append(result)
        self._start_waiting()

    def _start_waiting(self) -> None:
        if self._ordered:
            while self._waiting and self._turns[0] in self._waiting:
                self._start(self._turns.popleft())
        elif not self.held:
            for index in list(self._waiting):
                self._start(index)
        elif 0 in self._waiting:
            self._start(0)

    def _start(self, index: int) -> None:
        collective = self._waiting.pop(index)
        with self._talking(collective):
            flight = _Flight(index, collective, collective.group.start(collective))
        self._flying[self._started[index]].append(flight)
        self._started[index] += 1
        self.unstarted -= 1
