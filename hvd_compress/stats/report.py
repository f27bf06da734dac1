"""What `compression.stats()` gives."""

from __future__ import annotations

import dataclasses

from .text import format_bytes, format_table

#: The fields of `Stats` that only grow.
COUNTERS = (
    *("steps", "skipped_steps", "dense_bytes", "wire_bytes", "local_bytes", "messages"),
    "meetings",
    *("codec_seconds", "wait_seconds"),
)
#: The method of a sparse gradient that was gathered as it is.
BYPASSED = "sparse, bypassed"
#: The row of the weights that this optimizer broadcasts, with and without a compressor.
BROADCAST = "ZeroRedundancyOptimizer"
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
    """Totals on this rank since the compressor was made, or since an earlier reading.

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
    link_gbit: float = 0.0  # the slow link's speed before the first step, or 0 if it is unknown
    saved_seconds: float = 0.0  # the point of `saved_range` that is nearest to 0
    verdict: str = ""
    round_trip_seconds: float = 0.0  # what a message of almost no bytes took on that link
    #: The least and the most seconds saved against dense gradients. A loss is negative.
    saved_range: tuple[float, float] = (0.0, 0.0)
    meetings: int = 0  # of the hosts, under `local_steps`
    #: The time from each step's first gradient to its end.
    _span_seconds: float = dataclasses.field(default=0.0, repr=False, compare=False)
    #: The part of `codec_seconds` that may have been hidden, since other threads have spent it.
    _aside_seconds: float = dataclasses.field(default=0.0, repr=False, compare=False)
    #: The totals at the time of this reading, if it counts from an earlier one.
    _totals: Stats | None = dataclasses.field(default=None, repr=False, compare=False)
    #: Tells one compressor's readings from another's.
    _source: int = dataclasses.field(default=0, repr=False, compare=False)

    @property
    def ratio(self) -> float:
        return _ratio(self.dense_bytes, self.wire_bytes)

    def as_dict(self) -> dict[str, float]:
        """The numbers by name, with nothing nested, as loggers take them."""
        link = "link_gbit", "round_trip_seconds", "saved_seconds"
        return {name: getattr(self, name) for name in (*COUNTERS, "ratio", "relative_error", *link)}

    def _since(self, reading: Stats) -> Stats:
        """What these totals have gained after that reading."""
        earlier = reading._totals or reading
        names = *COUNTERS, "_span_seconds", "_aside_seconds"
        gains = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        if reading._source != self._source:
            raise ValueError("since must be an earlier stats() of this same compressor")
        tensors = {}
        for key, now in self.tensors.items():
            then = earlier.tensors.get(key, TensorStats())
            dense, wire = now.dense_bytes - then.dense_bytes, now.wire_bytes - then.wire_bytes
            tensors[key] = TensorStats(now.method, dense, wire, now.relative_error)
        return dataclasses.replace(self, **gains, tensors=tensors, _totals=self)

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
        if self.meetings:
            times += f"; the hosts met {self.meetings} times"
        if self.local_bytes:
            times += (
                f"\nThe table has this rank's share of what left its host. Its share of what "
                f"stayed inside is {format_bytes(self.local_bytes)}."
            )
        return "\n".join(filter(None, [self.verdict, format_table(table, 2), times, *self.notes]))


def _ratio(dense: float, wire: float) -> float:
    return dense / wire if wire else 1.0
