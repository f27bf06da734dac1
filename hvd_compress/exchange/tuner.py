"""`Auto`: time each allowed codec for a few steps, mildest first, and keep the first that does."""

from __future__ import annotations

import statistics
from typing import Any

from .. import validation
from ..codecs import BF16Codec, Codec, ExactCodec, QuantizeCodec
from ..codecs.onebit import OneBitCodec
from .transport import Transport

# A trial's first steps allocate buffers and are not timed. Five trials end within 50 steps.
_UNTIMED, _TIMED = 2, 7
# An exchange counts as hidden if it takes at most this share of a step.
_HIDDEN = 0.1
# A milder codec wins if its step is within this factor of the fastest.
_CLOSE = 1.05


class AutoCodec(ExactCodec):
    """Stands for the choice. On its own it sends exactly."""

    name = "auto"
    biased = True
    exchanges = ("gather", "sharded")
    default_min_bytes = Codec.default_min_bytes

    def __init__(self, max_error: float = 1.0) -> None:
        self.max_error = validation.number("max_error", max_error)

    def _candidates(self) -> dict[str, Codec]:
        """Rotation makes each block Gaussian, so these errors hold for any gradient."""
        ladder: list[tuple[str, Codec, float]] = [
            ("dense", ExactCodec(), 0),
            ("16-bit", BF16Codec(), 0.004),
            ("8-bit", QuantizeCodec(8, rotate=True), 0.01),
            ("4-bit", QuantizeCodec(4, rotate=True), 0.12),
            ("1-bit", OneBitCodec(), 0.8),
        ]
        for _, codec, _ in ladder:
            codec.seed = self.seed
        return {label: codec for label, codec, error in ladder if error <= self.max_error}


class Tuner:
    """`decision` is in JSON's types, equal on all ranks, and saved with the state."""

    def __init__(self, auto: AutoCodec, decision: dict[str, Any]) -> None:
        self._candidates, self._decision = auto._candidates(), decision
        self._trials: dict[str, list[float]] = decision.setdefault("trials", {})
        self._samples: list[tuple[float, float]] = []
        if len(self._candidates) == 1:
            decision.update(choice="dense", why="max_error allows nothing else")

    @property
    def label(self) -> str:
        return str(self._decision.get("choice") or list(self._candidates)[len(self._trials)])

    @property
    def codec(self) -> Codec:
        return self._candidates[self.label]

    def note(self) -> str:
        timed = ", ".join(
            f"{label} {step * 1e3:.0f} ms ({exchange * 1e3:.0f} exchanging)"
            for label, (step, exchange) in self._trials.items()
        )
        if "choice" not in self._decision:
            return f"Auto is timing {self.label}."
        return (
            f"Auto chose {self.label}: {self._decision['why']}." + bool(timed) * f" Steps: {timed}."
        )

    def observe(self, step_seconds: float, exchange_seconds: float, transport: Transport) -> None:
        """Count a step. At the end of a trial all ranks pool their times and decide alike."""
        if "choice" in self._decision:
            return
        self._samples.append((step_seconds, exchange_seconds))
        if len(self._samples) < _UNTIMED + _TIMED:
            return
        own = [statistics.median(column) for column in zip(*self._samples[_UNTIMED:])]
        self._samples.clear()
        steps, exchanges = zip(*transport.gather_json("hvd_compress.auto", own))
        # The rank that waits least waits for the network alone, not for a slower rank.
        label, step, exchange = self.label, statistics.mean(steps), min(exchanges)
        self._trials[label] = [step, exchange]
        if exchange <= _HIDDEN * step:
            self._decision.update(choice=label, why="it is the mildest that hides the exchange")
        elif len(self._trials) == len(self._candidates):
            fastest = min(step for step, _ in self._trials.values())
            choice = next(k for k, (step, _) in self._trials.items() if step <= _CLOSE * fastest)
            why = "none hides the exchange, and it is the mildest within 5% of the fastest"
            self._decision.update(choice=choice, why=why)
