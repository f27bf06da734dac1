"""The codecs that `Auto` chooses among."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config import validation
from ..kernels import Format
from .base import Codec, configured
from .cast import BF16Codec, ExactCodec
from .onebit import OneBitCodec
from .quantize import QuantizeCodec
from .sketch import SketchCodec


class AutoCodec(ExactCodec):
    """Stands for the choice. On its own it sends exactly."""

    name = "auto"
    biased = True
    exchanges = ("gather", "sharded")
    default_min_bytes = Codec.default_min_bytes

    def __init__(self, max_error: float = 1.0) -> None:
        self.max_error = validation.number("max_error", max_error)

    def check_decision(self, decision: Mapping[str, Any]) -> None:
        """Refuse a stored decision that this codec could not have made."""
        labels, trials = list(self.candidates()), decision.get("trials", {})
        timed = list(trials) == labels[: len(trials)] and all(len(t) == 2 for t in trials.values())
        if "choice" in decision:
            valid = decision["choice"] in labels and "why" in decision
        else:
            valid = len(trials) < len(labels)
        if not (timed and valid):
            raise ValueError(f"Auto cannot have decided {decision!r}")

    def candidates(self) -> dict[str, Codec]:
        """Rotation makes each block Gaussian, so these errors hold for any gradient."""
        ladder: list[tuple[str, Codec, float]] = [
            ("dense", ExactCodec(), 0),
            ("16-bit", BF16Codec(), 0.004),
            ("8-bit", QuantizeCodec(8, rotate=True), 0.01),
            ("4-bit", QuantizeCodec(4, rotate=True), 0.12),
            ("1-bit", OneBitCodec(), 0.8),
            ("sketch", SketchCodec(100), 2.2),
        ]
        seed, threads, ef = self.seed, self.threads, bool(self.feeds_back)
        allowed = [(label, codec) for label, codec, error in ladder if error <= self.max_error]
        return {label: configured(c, seed, threads, c.wire_dtype, ef) for label, c in allowed}


def formats_of(codec: Codec) -> list[Format]:
    """Those that the kernels may be asked for in this codec's steps."""
    codecs = codec.candidates().values() if isinstance(codec, AutoCodec) else [codec]
    return [each.traits.format for each in codecs]
