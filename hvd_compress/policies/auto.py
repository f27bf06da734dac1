"""`Auto`: time each allowed codec for a few steps, mildest first, and keep the first that does."""

from __future__ import annotations

import statistics
import time
from typing import Any

from ..codecs import AutoCodec, Codec
from ..transport.group import Group

# A trial's first steps allocate buffers and are not timed.
_UNTIMED, _TIMED = 2, 7
# An exchange counts as hidden if it takes at most this share of a step.
_HIDDEN = 0.1
# A milder codec wins if its step is within this factor of the fastest.
_CLOSE = 1.05


class Tuner:
    """`decision` is in JSON's types, equal on all ranks, and saved with the state."""

    def __init__(self, auto: AutoCodec, decision: dict[str, Any], name: str = "auto") -> None:
        self._candidates, self.decision, self.name = auto.candidates(), decision, name
        self._lapped_at = time.perf_counter()
        self._trials: dict[str, list[float]] = decision.setdefault("trials", {})
        self._samples: list[tuple[float, float]] = []
        if len(self._candidates) == 1:
            decision.update(choice="dense", why="max_error allows nothing else")

    @property
    def label(self) -> str:
        return str(self.decision.get("choice") or list(self._candidates)[len(self._trials)])

    @property
    def codec(self) -> Codec:
        return self._candidates[self.label]

    def note(self) -> str:
        timed = ", ".join(
            f"{label} {step * 1e3:.0f} ms ({exchange * 1e3:.0f} exchanging)"
            for label, (step, exchange) in self._trials.items()
        )
        if "choice" not in self.decision:
            return f"Auto is timing {self.label}."
        times = f" Steps: {timed}." if timed else ""
        return f"Auto chose {self.label}: {self.decision['why']}.{times}"

    def lap(self, exchange_seconds: float | None, group: Group) -> None:
        """Time the step that has just ended. None stands for one that says nothing of the codec."""
        if exchange_seconds is not None:
            self.observe(time.perf_counter() - self._lapped_at, exchange_seconds, group)
        self._lapped_at = time.perf_counter()

    def observe(self, step_seconds: float, exchange_seconds: float, group: Group) -> None:
        """Count a step. At the end of a trial all ranks pool their times and decide alike."""
        if "choice" in self.decision:
            return
        self._samples.append((step_seconds, exchange_seconds))
        if len(self._samples) < _UNTIMED + _TIMED:
            return
        own = [statistics.median(column) for column in zip(*self._samples[_UNTIMED:])]
        self._samples.clear()
        steps, exchanges = zip(*group.gather_json("hvd_compress.auto", own))
        # The rank that waits least waits for the network alone, not for a slower rank.
        label, step, exchange = self.label, statistics.mean(steps), min(exchanges)
        self._trials[label] = [step, exchange]
        if exchange <= _HIDDEN * step:
            self.decision.update(choice=label, why="it is the mildest that hides the exchange")
        elif len(self._trials) == len(self._candidates):
            fastest = min(step for step, _ in self._trials.values())
            choice = next(k for k, (step, _) in self._trials.items() if step <= _CLOSE * fastest)
            why = "none hides the exchange, and it is the mildest within 5% of the fastest"
            self.decision.update(choice=choice, why=why)
