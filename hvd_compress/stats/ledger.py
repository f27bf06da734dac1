"""The counters behind `compression.stats()`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import SupportsFloat

from . import verdict
from .link import Link
from .readout import to_floats
from .report import BROADCAST, BYPASSED, Stats, TensorStats
from .text import format_speed

_SERIALS = itertools.count(1)
ALONE = "There is one rank, so nothing is sent or saved."
_QUEUED = (
    "The time in codecs is the host's, and the device's counts as waiting. "
    "`hvd-compress doctor --gpu` gives the link speed at which coding breaks even."
)
_IDLE = (
    "Each backward pass sends the whole model, and some left weights without a gradient. If a step "
    "has several passes, set_requires_all_reduce(False) on the whole model until the last."
)
_EXACT_MEETING = (
    "At a meeting the hosts sent their weights uncompressed, since they had loaded other weights, "
    "had started from different ones, or had moved them further than the codec can send."
)
_APART = (
    "Each host has ended with weights of its own, after %d local step(s) since they last met. To "
    "share those, call compression.meet() on all ranks before you evaluate or save, or end on a "
    "multiple of local_steps."
)
_BROADCAST = (
    f"{BROADCAST} broadcasts all weights uncompressed in each step, and both sides of the ratio "
    "count that. Use a plain optimizer, or give it a process_group of one host's ranks."
)


class Account:
    """What each step of one plan sends. Steps only count themselves, to stay cheap."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorStats] = {}
        self.overhead = 0.0  # padding and bookkeeping bytes
        self.local_bytes = 0.0
        self.messages = 0

    @functools.cached_property
    def of_meeting(self) -> Account:
        """The same bytes, in the place of no dense ones: the local steps have counted those."""
        account = copy.copy(self)
        account.tensors = {
            key: dataclasses.replace(sent, dense_bytes=0) for key, sent in self.tensors.items()
        }
        return account


class Ledger:
    """One compressor's counters."""

    def __init__(self) -> None:
        self.steps = self.skipped_steps = self.messages = 0
        self.codec_seconds = self.wait_seconds = self._overhead = self._local_bytes = 0.0
        self._sharers = 1  # the ranks that share this one's slow link
        self._rings = 1  # how many exchanges of this host were timing the link together
        self._layout, self._source = "", next(_SERIALS)
        #: Whether `Auto` chooses the codec.
        self.chooses = False
        #: With these, an exchange is a meeting and no step.
        self.local_steps = self.meetings = 0
        #: For each model, the steps since the hosts last met.
        self.unmet_steps: dict[int, int] = {}
        #: The slow link, once it has been timed.
        self.link: Link | None = None
        #: The part of `codec_seconds` that other threads have spent.
        self.aside_seconds = 0.0
        self._span_seconds, self._span_start = 0.0, perf_counter()
        self._has_gradient = False
        self.notes: dict[str, str] = {}
        #: Whether coding is only queued for a device, so that its time there counts as waiting.
        self.queued = False
        #: The last sample of each tensor's squared error and squared size, maybe on a device.
        self.errors: dict[str, tuple[SupportsFloat, SupportsFloat]] = {}
        self._tensors: dict[str, TensorStats] = {}
        self._uncounted: dict[Account, int] = {}

    def start_span(self) -> None:
        """No dense gradient could have left before now, unless this step has already had one."""
        if not self._has_gradient:
            self._span_start = perf_counter()

    def note_gradient(self) -> None:
        """Call it from a step's first gradient on, or never. Without it the whole step counts."""
        self.start_span()
        self._has_gradient = True

    def count(self, account: Account, finite: bool) -> None:
        if self.local_steps:
            account = account.of_meeting
        else:
            self.steps += 1
            self.skipped_steps += not finite
        self._count(account)

    def count_local_step(self, account: Account) -> None:
        self.steps += 1
        self._count(account)

    def count_exact_meeting(self, size: float) -> None:
        self.count_aside(size * self._rings, messages=1)
        self.notes["exact meeting"] = _EXACT_MEETING

    def _count(self, account: Account) -> None:
        self._span_seconds += perf_counter() - self._span_start
        self._span_start, self._has_gradient = perf_counter(), False
        if account not in self._uncounted and len(self._uncounted) >= 8:
            self._add_up()
        self._uncounted[account] = self._uncounted.pop(account, 0) + 1

    @contextlib.contextmanager
    def coding(self) -> Iterator[None]:
        """For a front end's work after an exchange, which dense training does not have."""
        started = perf_counter()
        yield
        self.codec_seconds += self._add_to_span(started)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a front end's own messages."""
        started = perf_counter()
        yield
        self.wait_seconds += self._add_to_span(started)

    def _add_to_span(self, started: float) -> float:
        seconds = perf_counter() - started
        self._span_seconds += seconds
        self._span_start += seconds
        return seconds

    def count_waste(self, account: Account) -> None:
        """Count the bytes and messages of a step that had to be made again."""
        self._overhead += account.overhead + sum(t.wire_bytes for t in account.tensors.values())
        self._local_bytes += account.local_bytes
        self.messages += account.messages

    def count_aside(self, size: float, messages: int) -> None:
        """Count messages that belong to no tensor, in which this rank has sent `size` bytes."""
        self._overhead += size / self._sharers
        self._local_bytes += size - size / self._sharers
        self.messages += messages

    def count_idle(self, keys: Iterable[str]) -> None:
        """The step that was just counted sent zeros for these tensors, and dense would not have."""
        account = next(reversed(self._uncounted))
        for key in keys:
            counted = account.tensors[key]
            self.add(key, TensorStats(counted.method, -counted.dense_bytes))
        self.notes["idle"] = _IDLE

    def count_alone(self) -> None:
        """Count a step of a single rank, which needed no exchange."""
        self.steps += 1
        self.notes["ranks"] = ALONE

    def note_layout(self, note: str, sharers: int, rings: int = 1) -> None:
        self._layout, self._sharers, self._rings = note, sharers, rings

    def note_host_memory(self) -> None:
        self.notes["host"] = "Gradients on a device go through host memory to be coded."

    def note_detour(self, why: str) -> None:
        self.notes["detour"] = f"Payloads leave the device through host memory, since {why}."

    def add(self, key: str, sent: TensorStats, times: float = 1) -> None:
        total = self._tensors.setdefault(key, TensorStats())
        total.method = sent.method or total.method
        total.dense_bytes += times * sent.dense_bytes
        total.wire_bytes += times * sent.wire_bytes

    def count_gathered(self, key: str, sent: TensorStats, ranks: int) -> None:
        """Count a sparse gradient of this rank's, which each of the others has been sent."""
        share = (ranks - 1) / self._sharers
        self._local_bytes += sent.wire_bytes * (ranks - 1 - share)
        self.add(key, sent, share)

    def count_broadcast(self, size: int, ranks: int, in_tree: bool = False) -> None:
        """Count weights of which each of these ranks has sent its part to the others."""
        part, crossings = size / ranks, 0.0
        if ranks > self._sharers:  # Fewer ranks are taken to be those of one host.
            crossings = _crossings(ranks, self._sharers, in_tree)
            self.add(BROADCAST, TensorStats("exact: weights", part, part), crossings)
            self.notes[BROADCAST] = _BROADCAST
        self._local_bytes += part * (ranks - 1 - crossings)

    def totals(self) -> dict[str, TensorStats]:
        self._add_up()
        return self._tensors

    def why_idle(self) -> str:
        """Why nothing has been coded, or "" if something has."""
        methods = sorted({tensor.method for tensor in self.totals().values()})
        if any(not method.startswith(("exact", BYPASSED)) for method in methods):
            return ""
        why = f"Its tensors were sent as {' and '.join(map(repr, methods))}."
        if not methods:
            why = "No backward pass went through the distributed model or optimizer."
        return self.notes.get("ranks") or why

    def say_if_idle(self, codec: str) -> None:
        """For the end of a run, when warnings may no longer be shown."""
        if why := self.why_idle():
            logging.getLogger(__name__).warning("%s has compressed nothing. %s", codec, why)

    def say_if_apart(self) -> None:
        if self.unmet_steps:
            logging.getLogger(__name__).warning(_APART, max(self.unmet_steps.values()))
            self.unmet_steps.clear()

    def _add_up(self) -> None:
        for account, times in self._uncounted.items():
            self._overhead += times * account.overhead
            self._local_bytes += times * account.local_bytes
            self.messages += times * account.messages
            for key, sent in account.tensors.items():
                self.add(key, sent, times)
        self._uncounted.clear()

    def report(self, since: Stats | None = None) -> Stats:
        self._add_up()
        floats = to_floats([value for pair in self.errors.values() for value in pair])
        squares = dict(zip(self.errors, zip(floats[::2], floats[1::2])))
        self.errors.update(squares)  # Until the next sample, a reading does not wait at all.
        tensors = {}
        for key, total in self._tensors.items():
            sizes = round(total.dense_bytes), round(total.wire_bytes)
            error = _relative([squares[key]] if key in squares else [])
            tensors[key] = TensorStats(total.method, *sizes, error)
        dense = round(sum(total.dense_bytes for total in self._tensors.values()))
        wire = round(sum(total.wire_bytes for total in self._tensors.values()) + self._overhead)
        notes = list(filter(None, [*self.notes.values(), self._layout]))
        if dense > wire and self.queued:
            notes.append(_QUEUED)
        elif dense > wire and self.codec_seconds:
            even = self._sharers * break_even_gbit(dense, wire, self.codec_seconds)
            notes.append(
                f"On a link faster than {format_speed(even)}, coding takes longer than it saves."
            )
        elif dense and (wire or not self.local_steps):
            notes.append("No bytes were saved: see how each tensor is sent.")
        stats = Stats(
            self.steps, self.skipped_steps, dense, wire, self.messages, self.codec_seconds,
            self.wait_seconds, _relative(list(squares.values())), tensors, notes,
            round(self._local_bytes), _span_seconds=self._span_seconds, _source=self._source,
            _aside_seconds=self.aside_seconds, meetings=self.meetings,
        )  # fmt: skip
        stats = stats._since(since) if since else stats
        link = self.link and self.link._replace(size=self.link.size * self._rings)
        if link:
            stats.link_gbit, stats.round_trip_seconds = link.gbit, link.trip
        if self.notes.get("ranks"):
            stats.verdict = "Compression changes nothing until the job has a second rank."
        elif self.local_steps and stats.steps and not stats.meetings:
            stats.verdict = "The hosts have not met in these steps, so nothing has been sent."
        else:
            judged = verdict.judge(stats, link, self._sharers, self.queued, self.chooses)
            stats.saved_range, stats.verdict = judged
            stats.saved_seconds = sorted([0.0, *stats.saved_range])[1]
        return stats


def break_even_gbit(dense_bytes: float, wire_bytes: float, codec_seconds: float) -> float:
    """The link speed at which the bytes saved would have taken as long as coding did."""
    return 8 * (dense_bytes - wire_bytes) / codec_seconds / 1e9


def _crossings(ranks: int, sharers: int, in_tree: bool) -> float:
    """How many of a broadcast's messages leave a host, on average over its roots.

    In a ring each rank sends to the next. In a binomial tree the distance doubles in each round.
    Each host has `sharers` consecutive ranks.
    """
    if not in_tree:
        return (ranks - 1) / sharers
    distances = (1 << power for power in range((ranks - 1).bit_length()))
    return sum(min(d, ranks - d) * min(d, ranks - d, sharers) / sharers for d in distances)


def _relative(squares: list[tuple[float, float]]) -> float:
    size = sum(size for _, size in squares)
    return (sum(error for error, _ in squares) / size) ** 0.5 if size else 0.0
