"""Counters, and the report that `compression.stats()` gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import SupportsFloat

ALONE = "There is one rank, so nothing is sent or saved."
_QUEUED = (
    "The time in codecs is the host's, and the device's counts as waiting. "
    "`hvd-compress doctor --gpu` gives the link speed at which coding breaks even."
)
_IDLE = (
    "Each backward pass sends the whole model, and some left weights without a gradient. If a step "
    "has several passes, set_requires_all_reduce(False) on the whole model until the last."
)
_MOST_ROWS = 20


@dataclasses.dataclass
class TensorStats:
    """One tensor's totals on this rank."""

    method: str = ""  # how it was last sent
    dense_bytes: float = 0
    wire_bytes: float = 0
    #: |sent - offered| / |offered| on this rank, when it was last sampled.
    relative_error: float = 0.0

    @property
    def ratio(self) -> float:
        return _ratio(self.dense_bytes, self.wire_bytes)


@dataclasses.dataclass
class Stats:
    """Totals on this rank since the compressor was made. It prints as a table.

    On several hosts, `dense_bytes` and `wire_bytes` are this rank's share of what leaves its host.
    """

    steps: int
    skipped_steps: int  # of those, the ones with a gradient that was not finite
    dense_bytes: int  # what a ring allreduce of the same gradients would have sent
    wire_bytes: int
    messages: int  # collective operations
    codec_seconds: float
    wait_seconds: float
    relative_error: float
    tensors: dict[str, TensorStats]
    notes: list[str]
    local_bytes: int = 0  # on several hosts, its share of what stays inside its host

    @property
    def ratio(self) -> float:
        return _ratio(self.dense_bytes, self.wire_bytes)

    def __str__(self) -> str:
        largest = sorted(self.tensors.items(), key=lambda item: -item[1].dense_bytes)
        rows: list[tuple[str, TensorStats | Stats]] = [*largest[:_MOST_ROWS], ("total", self)]
        table = [("tensor", "sent as", "dense", "wire", "ratio", "error")]
        for name, row in rows:
            sizes = format_bytes(row.dense_bytes), format_bytes(row.wire_bytes)
            figures = f"{row.ratio:.1f}x", f"{row.relative_error:.3f}"
            table.append((name, getattr(row, "method", ""), *sizes, *figures))
        if len(largest) > _MOST_ROWS:
            table.insert(-1, (f"({len(largest) - _MOST_ROWS} more)", "", "", "", "", ""))
        each = 1000 / max(self.steps, 1)
        times = (
            f"{self.steps} steps ({self.skipped_steps} not finite); a step took "
            f"{self.codec_seconds * each:.1f} ms in codecs and "
            f"{self.wait_seconds * each:.1f} ms waiting"
        )
        if self.local_bytes:
            times += (
                f"\nThe table has this rank's share of what left its host. Its share of what "
                f"stayed inside is {format_bytes(self.local_bytes)}."
            )
        return "\n".join([format_table(table, left=2), times, *self.notes])


class Account:
    """What each step of one plan sends. Steps only count themselves, to stay cheap."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorStats] = {}
        self.overhead = 0.0  # padding and bookkeeping bytes
        self.local_bytes = 0.0
        self.messages = 0


class Ledger:
    """One compressor's counters."""

    def __init__(self) -> None:
        self.steps = self.skipped_steps = self.messages = 0
        self.codec_seconds = self.wait_seconds = self._overhead = self._local_bytes = 0.0
        self._sharers = 1  # the ranks that share this one's slow link
        self._layout = ""
        self.notes: dict[str, str] = {}
        #: Whether coding is only queued for a device, so that its time there counts as waiting.
        self.queued = False
        #: The last sample of each tensor's squared error and squared size, maybe on a device.
        self.errors: dict[str, tuple[SupportsFloat, SupportsFloat]] = {}
        self._tensors: dict[str, TensorStats] = {}
        self._unsettled: dict[Account, int] = {}

    def count(self, account: Account, finite: bool) -> None:
        self.steps += 1
        self.skipped_steps += not finite
        if account not in self._unsettled and len(self._unsettled) >= 8:
            self._settle()
        self._unsettled[account] = self._unsettled.pop(account, 0) + 1

    def count_waste(self, account: Account) -> None:
        """Count the bytes and messages of a step that had to be made again."""
        self._overhead += account.overhead + sum(t.wire_bytes for t in account.tensors.values())
        self._local_bytes += account.local_bytes
        self.messages += account.messages

    def count_idle(self, keys: Iterable[str]) -> None:
        """The step that was just counted sent zeros for these tensors, and dense would not have."""
        account = next(reversed(self._unsettled))
        for key in keys:
            counted = account.tensors[key]
            self.add(key, TensorStats(counted.method, -counted.dense_bytes))
        self.notes["idle"] = _IDLE

    def count_alone(self) -> None:
        """Count a step of a single rank, which needed no engine."""
        self.steps += 1
        self.notes["ranks"] = ALONE

    def note_layout(self, note: str, sharers: int) -> None:
        self._layout, self._sharers = note, sharers

    def note_host_memory(self) -> None:
        self.notes["host"] = "Gradients on a device go through host memory to be coded."

    def note_detour(self, why: str) -> None:
        self.notes["detour"] = f"Payloads leave the device through host memory, since {why}."

    def add(self, key: str, sent: TensorStats, times: int = 1) -> None:
        total = self._tensors.setdefault(key, TensorStats())
        total.method = sent.method
        total.dense_bytes += times * sent.dense_bytes
        total.wire_bytes += times * sent.wire_bytes

    def bypass(self, key: str, size: float, ranks: int) -> None:
        """Count a sparse gradient of `size` bytes that was gathered without compression."""
        leaving = size * (ranks - 1) / self._sharers
        self._local_bytes += size * (ranks - 1) - leaving
        self.add(key, TensorStats("sparse, bypassed", leaving, leaving))

    def _settle(self) -> None:
        for account, times in self._unsettled.items():
            self._overhead += times * account.overhead
            self._local_bytes += times * account.local_bytes
            self.messages += times * account.messages
            for key, sent in account.tensors.items():
                self.add(key, sent, times)
        self._unsettled.clear()

    def report(self) -> Stats:
        self._settle()
        squares = {key: (float(error), float(size)) for key, (error, size) in self.errors.items()}
        tensors = {
            key: TensorStats(
                total.method,
                round(total.dense_bytes),
                round(total.wire_bytes),
                _relative([squares[key]] if key in squares else []),
            )
            for key, total in self._tensors.items()
        }
        dense = round(sum(total.dense_bytes for total in self._tensors.values()))
        wire = round(sum(total.wire_bytes for total in self._tensors.values()) + self._overhead)
        notes = [*self.notes.values(), *filter(None, [self._layout])]
        if dense > wire and self.queued:
            notes.append(_QUEUED)
        elif dense > wire and self.codec_seconds:
            even = self._sharers * break_even_gbit(dense, wire, self.codec_seconds)
            notes.append(
                f"On a link faster than {even:.1f} Gbit/s, coding takes longer than it saves."
            )
        elif dense:
            notes.append("No bytes were saved: see how each tensor is sent.")
        return Stats(
            self.steps, self.skipped_steps, dense, wire, self.messages, self.codec_seconds,
            self.wait_seconds, _relative(list(squares.values())), tensors, notes,
            round(self._local_bytes),
        )  # fmt: skip


def break_even_gbit(dense_bytes: float, wire_bytes: float, codec_seconds: float) -> float:
    """The link speed at which the bytes saved would have taken as long as coding did."""
    return 8 * (dense_bytes - wire_bytes) / codec_seconds / 1e9


def format_bytes(count: float) -> str:
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Rows of text in columns, the first `left` flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def _ratio(dense: float, wire: float) -> float:
    return dense / wire if wire else 1.0


def _relative(squares: list[tuple[float, float]]) -> float:
    size = sum(size for _, size in squares)
    return (sum(error for error, _ in squares) / size) ** 0.5 if size else 0.0
