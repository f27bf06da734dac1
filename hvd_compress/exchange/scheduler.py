"""Moves exchanges through their rounds without blocking, on the caller's thread."""

from __future__ import annotations

import collections
from collections.abc import Generator, Sequence
from typing import Any

from ..kernels import Array
from .transport import Collective, Transport

#: An exchange yields each collective that it needs, and is sent the bytes received.
Rounds = Generator[Collective, Array, Any]
# On an ordered transport, how many later exchanges start before an exchange's next round.
_LAG = 2


class Scheduler:
    """One step's exchanges, numbered alike on every rank, with `rounds[i]` collectives each.

    Exchange 0 is the roll call. Where collectives have names, the others start once it has ended
    with no result. They never wait for each other, so ranks may add them in different orders.
    """

    def __init__(self, transport: Transport, rounds: Sequence[int]) -> None:
        self._transport = transport
        self._exchanges: dict[int, Rounds] = {}
        self._waiting: dict[int, Collective] = {}
        self.flying: dict[int, Any] = {}
        #: Whether exchanges are waiting for the roll call.
        self.held = not transport.ordered
        #: Exchanges that have ended, with what they returned.
        self.arrived: collections.deque[tuple[int, Any]] = collections.deque()
        turns = sorted(
            (i + _LAG * r, -r, i) for i, count in enumerate(rounds) for r in range(count)
        )
        self._turns = collections.deque(index for _, _, index in turns)

    def add(self, index: int, exchange: Rounds) -> None:
        self._exchanges[index] = exchange
        self._resume(index, None)

    def poll(self) -> None:
        for index in [i for i, handle in self.flying.items() if self._transport.done(handle)]:
            self._resume(index, self._transport.result(self.flying.pop(index)))

    def _resume(self, index: int, received: Array) -> None:
        try:
            self._waiting[index] = self._exchanges[index].send(received)
        except StopIteration as end:
            del self._exchanges[index]
            self.arrived.append((index, end.value))
            self.held = self.held and end.value is not None
        if self._transport.ordered:
            while self._waiting and self._turns[0] in self._waiting:
                self._start(self._turns.popleft())
        else:
            for waiting in [i for i in self._waiting if i == 0 or not self.held]:
                self._start(waiting)

    def _start(self, index: int) -> None:
        self.flying[index] = self._transport.start(self._waiting.pop(index))
