"""What a few timed transfers say of the slow link, and what they leave open."""

from __future__ import annotations

import math
from typing import NamedTuple

from .text import format_seconds, format_speed

# After a pause, a shaper may let a burst through at any speed. It is taken to be at most these
# bytes, and at most what the link carries in these seconds.
BURST_BYTES, BURST_SECONDS = 1 << 20, 0.05


class Link(NamedTuple):
    ranks: int
    #: The seconds that a message of almost no bytes took.
    trip: float
    #: The bytes of a transfer, and the least and the most seconds that it took, with its trip.
    size: int
    quick_seconds: float
    slow_seconds: float
    #: Whether there were enough bytes to get beyond a burst.
    sustained: bool

    @property
    def resolved(self) -> bool:
        """Whether the bytes took longer than the trip, so that their time can be told from it."""
        return self.quick_seconds > 2 * self.trip

    @property
    def gbit(self) -> float:
        """The speed, or the least that it can be if it is not resolved. 0 is unknown."""
        seconds = self.quick_seconds - self.trip if self.resolved else self.slow_seconds
        return 8e-9 * self.size / seconds if self.sustained else 0.0

    def least_seconds(self, size: float) -> float:
        """Without latency. TCP's pacing spreads even a quick transfer over up to half a trip."""
        return size / self.size * max(self.quick_seconds - 1.5 * self.trip, 0)

    @property
    def burst_seconds(self) -> float:
        """What a burst may take off that."""
        return min(self.least_seconds(BURST_BYTES), BURST_SECONDS)

    def most_seconds(self, size: float) -> float:
        """With a trip for each transfer, since a library keeps only so many bytes in flight."""
        return size / self.size * self.slow_seconds if self.sustained else math.inf

    def describe(self) -> str:
        bound = "at least " * (not self.resolved)
        speed = bound + format_speed(self.gbit) if self.gbit else "unknown speed"
        return f"link of {speed} with a round trip of {format_seconds(self.trip)}"
