"""Moves a step's exchanges through their rounds, and starts each round as soon as it can start."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels import Array
from .group import Collective, Handle, Progress, Rounds

THREAD_NAME = "hvd_compress.rounds"
# The lanes of the roll call and the vote. Those of the buckets are the numbers of their rounds.
_ROLL_CALL, _VOTE = -1, -2


class _Flight(NamedTuple):
    exchange: int
    handle: Handle


class Scheduler:
    """Exchanges are numbered alike on every rank, and number i yields `collectives[i]`.

    The first is the roll call. The last is the vote, which vouches for the buckets between them:
    counted from the end, each of its rounds is made only after that round of every bucket.

    Ranks may add buckets in different orders. In an ordered group, collectives wait for their
    `turns`. An exchange whose own code fails still sends all its messages, with whatever its
    buffers hold, so that no rank is left waiting for it.

    A round that leads to another is awaited by a thread, if the group allows that. The thread then
    runs the exchange's code within `coding`. All such code runs under `lock`, and so must the calls
    of every method but `results`.
    """

    def __init__(
        self,
        collectives: Sequence[Sequence[Collective]],
        turns: Sequence[Sequence[int]] | None,
        coding: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._collectives, self._group, self._coding = collectives, collectives[0][0].group, coding
        self._turns = None if turns is None else collections.deque(turns)
        self._vote = len(collectives) - 1
        self.lock = threading.Condition()
        self._exchanges: dict[int, Rounds[Any] | None] = {}
        self._started = [0] * len(collectives)
        #: How many buckets have yet to make their last round, the one before that, and so on.
        self._unmade = collections.Counter(n for own in collectives[1:-1] for n in range(len(own)))
        #: What the vote has received, while it waits for those.
        self._vote_waits: list[Array | None] = []
        #: The collectives that are made and not started, by exchange.
        self._made: dict[int, Collective] = {}
        #: A thread's flights, in order. That cannot deadlock, since every rank starts all first
        #: rounds unprompted, and each later round once the one before it has ended.
        self._lanes: dict[int, collections.deque[_Flight]] = {}
        self._threads: list[threading.Thread] = []
        #: The flights that the caller awaits.
        self._flying: collections.deque[_Flight] = collections.deque()
        #: What has been received, and not yet given to its exchange. Threads add to it unlocked.
        self._landed: collections.deque[tuple[int, Array | None]] = collections.deque()
        self._ended: collections.deque[Any] = collections.deque()
        #: While this is set, only the roll call may start.
        self.held = False
        #: How long the caller has waited for the group, and how long threads have run exchanges.
        self.wait_seconds = self.thread_seconds = 0.0
        #: The first error in an exchange's own code.
        self.failure: BaseException | None = None
        #: Whether nothing more can be sent, and the group's error if a thread has met it.
        self.broken = False
        self._unraised: Exception | None = None

    def open(self, roll_call: Rounds[None] | None, codec: str) -> None:
        """Begin with the roll call or, as every other rank does, without one."""
        collectives = [c for own in self._collectives[not roll_call :] for c in own]
        with self._talking():
            self._group.expect(collectives, codec)
        if roll_call:
            self.add(0, roll_call)
        elif self._turns:
            turns = ([index for index in turn if index] for turn in self._turns)
            self._turns = collections.deque(filter(None, turns))

    def add(self, index: int, exchange: Rounds[Any] | None) -> None:
        """Start an exchange or, for None, send its buffers as they are."""
        self._exchanges[index] = exchange
        self._landed.append((index, None))
        self.advance()

    def add_missing(self, indices: range) -> None:
        for index in indices:
            if index not in self._exchanges:
                self.add(index, None)

    def silence(self, indices: range) -> None:
        """Run no more code of these exchanges."""
        self._exchanges.update({index: None for index in indices if index in self._exchanges})

    def abandon(self) -> None:
        """Send and await nothing more."""
        self.broken = True

    def advance(self) -> None:
        """Do all that needs no waiting."""
        if error := self._unraised:
            self._unraised = None
            raise error
        while not self.broken:
            if self._landed:
                self._resume(*self._landed.popleft())
            elif self._vote_waits and self._may_vote():
                self._resume(self._vote, self._vote_waits.pop())
            else:
                break
            self._start_made()

    def results(self) -> Iterator[Any]:
        """Wait for what each exchange returns, or None if it failed. The roll call's is first."""
        while True:
            with self.lock:
                self.advance()
                while not (self._ended or self._awaitable() or self.broken) and self._lanes:
                    with self.waiting():
                        self.lock.wait()
                    self.advance()
                if self.broken:
                    return
                if not (self._ended or self._flying):
                    break
                flight = None if self._ended else self._flying[0]
            if flight is None:
                yield self._ended.popleft()
                continue
            with self._talking(), self.waiting():
                self._landed.append((flight.exchange, self._group.result(flight.handle)))
                self._flying.popleft()
        for thread in self._threads:  # One that outlived Python would abort the process.
            thread.join()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if threading.current_thread() not in self._threads:
            self.wait_seconds += time.perf_counter() - started

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.broken = True
            raise

    @contextlib.contextmanager
    def _keeping_error(self) -> Iterator[None]:
        """A thread leaves its error for the caller to raise."""
        try:
            yield
        except Exception as error:
            with self.lock:
                self.broken, self._unraised = True, error

    def _awaitable(self) -> bool:
        """Until the roll call has ended, nothing says that the other messages will ever come."""
        return bool(self._flying) and _ROLL_CALL not in self._lanes

    def _rounds_after_next(self, index: int) -> int:
        return len(self._collectives[index]) - self._started[index] - 1

    def _may_vote(self) -> bool:
        return not self._unmade[self._rounds_after_next(self._vote)]

    def _resume(self, index: int, received: Array | None) -> None:
        if index == self._vote and not self._may_vote():
            self._vote_waits.append(received)
            return
        exchange, result = self._exchanges[index], None
        try:
            if exchange is not None:
                exchange.send(received)
        except StopIteration as end:
            result = end.value
        except BaseException as error:
            self.failure, self._exchanges[index] = self.failure or error, None
        if (later := self._rounds_after_next(index)) < 0:
            self._ended.append(result)
            return
        self._made[index] = self._collectives[index][self._started[index]]
        self._unmade[later] -= 0 < index < self._vote

    def _start_made(self) -> None:
        if self._turns is not None:
            while self._turns and all(index in self._made for index in self._turns[0]):
                self._start(self._turns.popleft())
        elif indices := [index for index in self._made if not (index and self.held)]:
            self._start(indices)

    def _start(self, indices: Sequence[int]) -> None:
        collectives, progress = list(map(self._made.pop, indices)), self._group.progress
        # A group that cannot send from a device waits for it, so that time is not coding.
        staged = progress is not Progress.QUEUE and not isinstance(collectives[-1].data, np.ndarray)
        with self._talking(), self.waiting() if staged else contextlib.nullcontext():
            for flight in map(_Flight, indices, self._group.start_together(collectives)):
                index = flight.exchange
                leads_on = self._rounds_after_next(index) > 0 or (index == 0 and self.held)
                if progress is Progress.QUEUE:
                    self._landed.append((index, self._group.result(flight.handle)))
                elif progress is Progress.THREAD and leads_on:
                    lane = {0: _ROLL_CALL, self._vote: _VOTE}.get(index, self._started[index])
                    self._hand_over(lane, flight)
                elif index == 0 and progress is Progress.THREAD:
                    self._flying.appendleft(flight)
                else:
                    self._flying.append(flight)
                self._started[index] += 1

    def _hand_over(self, lane: int, flight: _Flight) -> None:
        if lane in self._lanes:
            self._lanes[lane].append(flight)
            return
        self._lanes[lane] = collections.deque([flight])
        thread = threading.Thread(target=self._watch, args=[lane], name=THREAD_NAME, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _watch(self, lane: int) -> None:
        flights = self._lanes[lane]
        while True:
            with self._keeping_error():
                self._landed.append((flights[0].exchange, self._group.result(flights[0].handle)))
                # The caller must not find the group broken before it can find the error.
                with self.lock, self._keeping_error(), self._coding():
                    started = time.perf_counter()
                    self.advance()
                    self.thread_seconds += time.perf_counter() - started
            with self.lock:
                flights.popleft()
                self.lock.notify()
                if self.broken or not flights:
                    del self._lanes[lane]
                    return
