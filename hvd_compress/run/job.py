"""One training process under `hvd-compress run`: its compressors, and what rank 0 says of them."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import multiprocessing.util
import os
import sys
import time
from typing import NamedTuple

from .. import seams
from ..compressors import Compressor, from_config
from ..stats import Ledger, format_bytes
from ..stats.text import format_seconds
from ..transport.group import is_running
from . import CONFIG_VARIABLE, WITNESS_VARIABLE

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


class Job:
    def __init__(self) -> None:
        self._config = json.loads(os.environ[CONFIG_VARIABLE])
        #: Whether the run must only be timed.
        self.dense = self._config == from_config({"compressor": "none"}).get_config()
        self._entries: list[_Entry] = []
        self._ours: set[Ledger] = set()
        #: Those whose state a resume would need, and that no trainer saves.
        self._unsaved: set[Ledger] = set()
        self._said: set[str] = set()
        self._reasons: list[str] = []
        self._keeps_own = False
        self._rank = int(os.environ.get("RANK") or os.environ.get("HOROVOD_RANK") or 0)
        self._steps: collections.Counter[int] = collections.Counter()
        self._first = self._last = 0.0

        @seams.wrap(Compressor, "__init__", "codec")
        def note(
            original: seams.Original, made: Compressor, /, *args: object, **how: object
        ) -> None:
            original(made, *args, **how)
            self._entries.append(_Entry(repr(made), made._runtime.ledger))

        with contextlib.suppress(OSError):
            os.remove(os.environ.get(WITNESS_VARIABLE, ""))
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
        self._last = time.perf_counter()
        self._first = self._first or self._last
        self._steps[id(optimizer)] += 1
        if self._steps[id(optimizer)] < 4:
            self._tell()

    def _tell(self) -> None:
        """Say early what the user may want to stop the job for."""
        for name, ledger in self._entries:
            if ledger.steps and ledger not in self._ours:
                self.keep_own(name)
            elif ledger.steps and ledger in self._unsaved and not ledger.notes.get("ranks"):
                self._say(_RESUME)
        for reason in self._refusals():
            self._say(f"A model is not compressed: {reason}")

    def _refusals(self) -> list[str]:
        refused = [ledger.notes.get("unserved", "") for _, ledger in self._entries]
        return [] if self._keeps_own else list(filter(None, [*self._reasons, *refused]))

    def _report(self) -> None:
        self._tell()
        used = [entry for entry in self._entries if entry.ledger.steps]
        coding = [entry for entry in used if not entry.ledger.why_idle()]
        for name, ledger in coding:
            stats = ledger.report()
            self._say(
                f"{name} sent {format_bytes(stats.wire_bytes)} in place of "
                f"{format_bytes(stats.dense_bytes)} in {stats.steps} steps, which is "
                f"{stats.ratio:.1f} times fewer bytes. {stats.verdict}"
            )
        if not (coding or self._keeps_own):
            why = self._why_idle(used)
            self._say(f"Nothing was compressed. {why[0].upper()}{why[1:]}")
        if (steps := max(self._steps.values(), default=0)) > 1:
            each = format_seconds((self._last - self._first) / (steps - 1))
            self._say(f"The {steps - 1} steps after the first took {each} each.")

    def _why_idle(self, used: list[_Entry]) -> str:
        if self.dense:
            return "SPEC is none."
        alone = [entry for entry in self._entries if entry.ledger.notes.get("ranks")]
        reasons = self._refusals() + [entry.ledger.why_idle() for entry in used + alone]
        return next(iter(reasons), _UNDISTRIBUTED if self._steps else "No optimizer made a step.")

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
