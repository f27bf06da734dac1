"""Counts one step's time, bytes and coding error for `stats()`, and gives its time to `Auto`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping

from ..kernels import Squares
from ..policies.auto import Tuner
from ..stats import Ledger
from .context import Outcome
from .pipeline import Pipeline

_ERROR_SAMPLE_STEPS = 64


class Meter:
    def __init__(self, ledger: Ledger, pipeline: Pipeline, tuner: Tuner | None) -> None:
        self._ledger, self._pipeline, self._tuner = ledger, pipeline, tuner
        step = pipeline.arenas.tensors.step
        self.samples_error = not pipeline.sampled or step % _ERROR_SAMPLE_STEPS == 0
        #: The time in the step's calls, and how much of that was spent waiting.
        self.seconds = self.wait_seconds = 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started

    def record(
        self, outcome: Outcome, waited: float, aside: float, errors: Mapping[int, Squares] | None
    ) -> None:
        """Other threads have coded for `aside` seconds."""
        ledger, pipeline, finite = self._ledger, self._pipeline, outcome is Outcome.FINITE
        self.wait_seconds = waited
        ledger.codec_seconds += self.seconds - waited + aside
        ledger.aside_seconds += aside
        ledger.wait_seconds += waited
        if outcome.has_means:
            ledger.count(pipeline.account, finite)
        elif outcome is not Outcome.RENEW:
            ledger.count_waste(pipeline.account)
        if finite and errors is not None:
            pipeline.sampled = True
            for index, spec in enumerate(pipeline.specs):
                ledger.errors.pop(spec.key, None)
                if index in errors:
                    ledger.errors[spec.key] = errors[index]
        if tuner := self._tuner:
            on_trial = finite and pipeline.plan.codec is tuner.codec
            tuner.lap(self.seconds if on_trial else None, pipeline.ranks)
            ledger.notes[tuner.name] = tuner.note()
