"""One training process under `hvd-compress run`: its compressors, and what rank 0 says of them."""

from __future__ import annotations

import dataclasses
import functools
import json
import multiprocessing.util
import os
import sys
import time
from typing import NamedTuple

from ..compressors import Compressor, from_config
from ..seams import Original
from ..stats import Ledger, format_bytes
from ..stats.text import format_seconds
from ..transport.group import is_running
from . import CONFIG_VARIABLE, witness

_RESUME = (
    "This script's checkpoints do not hold the compressor's state, so a resume starts the "
    "residuals from zero."
)
_UNDISTRIBUTED = (
    "No gradient went through DDP, FSDP2 or Horovod. Start the script on several processes with "
    "its launcher, such as torchrun."
)


class _Entry(NamedTuple):
    """What outlasts a compressor, which must be freed with its model."""

    name: str
    ledger: Ledger


@dataclasses.dataclass
class _Clock:
    """The times of one optimizer's first and last steps."""

    first: float
    last: float = 0.0
    steps: int = 0


#: All compressors of this process, also those that the script has made before it began to train.
_entries: list[_Entry] = []


def make_compressor(original: Original, made: Compressor, /, *args: object, **how: object) -> None:
    original(made, *args, **how)
    # A subclass's own `__repr__` may need what its `__init__` has not set yet.
    _entries.append(_Entry(Compressor.__repr__(made), made._runtime.ledger))


class Job:
    def __init__(self) -> None:
        self._config = json.loads(os.environ[CONFIG_VARIABLE])
        #: Whether the run must only be timed.
        self.dense = self._config == from_config({"compressor": "none"}).get_config()
        self._ours: set[Ledger] = set()
        #: Those whose state a resume would need, and that no trainer saves.
        self._unsaved: set[Ledger] = set()
        self._said: set[str] = set()
        self._reasons: list[str] = []
        self._keeps_own = False
        self._rank = int(os.environ.get("RANK") or os.environ.get("HOROVOD_RANK") or 0)
        self._clocks: dict[int, _Clock] = {}
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        multiprocessing.util.Finalize(None, self._report, exitpriority=0)

    def compressor(self, saved: bool = False) -> Compressor:
        """A new one, which gives way to the script's own. A trainer's is `saved` with the model."""
        runtime = (compression := from_config(self._config))._runtime
        runtime.provisional = runtime.gets_optimizers = True
        self._ours.add(runtime.ledger)
        if not saved and (runtime.options.ef or runtime.options.momentum):
            self._unsaved.add(runtime.ledger)
        return compression

    def keep_own(self, name: str) -> None:
        self._keeps_own = True
        self._say(f"The script has chosen {name}, and keeps that.")

    def pass_over(self, reason: str) -> None:
        """A model that cannot be served trains as it would have."""
        self._reasons.append(reason)

    def note_step(self, optimizer: object) -> None:
        now = time.perf_counter()
        clock = self._clocks.setdefault(id(optimizer), _Clock(now))
        clock.last, clock.steps = now, clock.steps + 1
        if clock.steps < 4:
            self._tell()

    def _tell(self) -> None:
        """Say early what the user may want to stop the job for."""
        witness.dismiss()
        for name, ledger in _entries:
            if ledger.steps and ledger not in self._ours:
                self.keep_own(name)
            elif ledger.steps and ledger in self._unsaved and not ledger.notes.get("ranks"):
                self._say(_RESUME)
        for reason in self._refusals():
            self._say(f"A model is not compressed: {reason}")

    def _refusals(self) -> list[str]:
        refused = [ledger.notes.get("unserved", "") for _, ledger in _entries]
        return [] if self._keeps_own else list(filter(None, [*self._reasons, *refused]))

    def _report(self) -> None:
        used = [entry for entry in _entries if entry.ledger.steps]
        if not (used or self._clocks or self._refusals()):  # It may have spawned those that train.
            return
        self._tell()
        coding = [entry for entry in used if not entry.ledger.why_idle()]
        for number, (name, ledger) in enumerate(coding, 1):
            stats, name = ledger.report(), f"For model {number}, " * (len(coding) > 1) + name
            self._say(
                f"{name} sent {format_bytes(stats.wire_bytes)} in place of "
                f"{format_bytes(stats.dense_bytes)} in {stats.steps} steps, which is "
                f"{stats.ratio:.1f} times fewer bytes. {stats.verdict.replace('Auto()', 'auto')}"
            )
        if not (coding or self._keeps_own):
            why = self._why_idle(used)
            self._say(f"Nothing was compressed. {why[0].upper()}{why[1:]}")
        clock = max(self._clocks.values(), key=lambda each: each.steps, default=None)
        if clock and (later := clock.steps - 1):
            each = format_seconds((clock.last - clock.first) / later)
            self._say(f"The {later} steps after the first took {each} each.")

    def _why_idle(self, used: list[_Entry]) -> str:
        if self.dense:
            return "SPEC is none."
        alone = [entry for entry in _entries if entry.ledger.notes.get("ranks")]
        reasons = self._refusals() + [entry.ledger.why_idle() for entry in used + alone]
        return next(iter(reasons), _UNDISTRIBUTED)

    def _say(self, text: str) -> None:
        if self._find_rank() == 0 and text not in self._said:
            self._said.add(text)
            print(f"hvd-compress: {text}", file=sys.stderr, flush=True)

    def _find_rank(self) -> int:
        """A script may have shut its framework down, so the last answer is kept."""
        if is_running("torch.distributed"):
            self._rank = sys.modules["torch.distributed"].get_rank()
        for name in filter(is_running, ("horovod.torch", "horovod.tensorflow")):
            self._rank = sys.modules[name].rank()
        return self._rank


def current() -> Job:
    job = _of_process(os.getpid())
    job._find_rank()
    return job


@functools.cache
def _of_process(number: int) -> Job:
    """A fork has a job of its own."""
    return Job()
