"""Where the time of a step goes under `OneBit()`, and when its messages travel.

python -m benchmarks.timeline [--model wide] [--link 1gbit] [--hosts 2x1 --rtt 50ms] [--rounds 12]

The methods take turns on two ranks, or on the given hosts. The parts of a step are means over the
middle half of the steps, so they add up. The messages are those of the median step.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import horovod.torch as hvd
import torch

from hvd_compress.cli import hosts, launch, links
from hvd_compress.cli.bench import torch_steps, workload
from hvd_compress.cli.bench.methods import ALONE
from hvd_compress.cli.bench.turns import Contender
from hvd_compress.kernels import Native
from hvd_compress.stats import format_table
from hvd_compress.transport.horovod_torch import HorovodGroup
from hvd_compress.transport.torch_peers import TaggedPeers

METHODS = (ALONE, "onebit", "ddp:onebit")
KERNELS = ("encode", "checksum", "decode", "sample_squares")
# The first 16 steps all update the scales. A turn's first step meets cold caches and idle links.
_WARM_UP_STEPS, _TURN_STEPS = 16, 11


@dataclasses.dataclass
class Step:
    """One rank's. All ranks are on one machine, so they read the same clock."""

    began: float = 0
    last_gradient: float = 0
    ended: float = 0
    #: The training thread's seconds in each kernel, in all of the exchange's work, and in waits.
    kernels: dict[str, float] = dataclasses.field(default_factory=collections.Counter)
    coding: float = 0
    waiting: float = 0
    #: The processor time of the process's other threads.
    aside: float = 0
    #: By its name, when each message was started and when it was taken.
    messages: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def parts(self, everyone: Sequence[Step]) -> dict[str, float]:
        behind = max(step.last_gradient for step in everyone) - self.last_gradient
        for_rank, whole = min(behind, self.waiting), self.ended - self.began
        return {
            **{name: self.kernels[name] for name in KERNELS},
            "the exchange's Python": self.coding - sum(self.kernels.values()),
            "waiting for a slower rank": for_rank,
            "waiting for messages": self.waiting - for_rank,
            "the model, and all else": whole - self.coding - self.waiting,
            "step": whole,
            "other threads, meanwhile": self.aside,
        }


class Recorder:
    """Making one wraps the kernels and the groups of this process for good."""

    def __init__(self) -> None:
        self._step = Step()
        self._names: dict[int, str] = {}
        for name in KERNELS:
            _wrap(Native, name, functools.partial(self._kernel, name))
        for group in (HorovodGroup, TaggedPeers):
            _wrap(group, "start", self._start)
            _wrap(group, "result", self._result)

    def record(self, contender: Contender) -> Step:
        before = _clocks(contender)
        step = self._step = Step(began=time.perf_counter())
        contender.train(1)
        step.ended = time.perf_counter()
        spent = (late - early for late, early in zip(_clocks(contender), before))
        step.coding, step.waiting, step.aside = spent
        return step

    def note_gradient(self, gradient: torch.Tensor) -> None:
        self._step.last_gradient = time.perf_counter()

    def _kernel(self, name: str, call: Callable[[], Any], *_: Any) -> Any:
        started, result = time.perf_counter(), call()
        if threading.current_thread() is threading.main_thread():
            self._step.kernels[name] += time.perf_counter() - started
        return result

    def _start(self, call: Callable[[], Any], collective: Any) -> Any:
        name = collective.name.split(".", 2)[-1]
        self._step.messages[name] = [time.perf_counter()]
        self._names[id(handle := call())] = name
        return handle

    def _result(self, call: Callable[[], Any], handle: Any) -> Any:
        result = call()
        self._step.messages[self._names.pop(id(handle))].append(time.perf_counter())
        return result


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda own, *a: wrapper(functools.partial(method, own, *a), *a))


def _clocks(contender: Contender) -> tuple[float, float, float]:
    aside = time.process_time() - time.thread_time()
    if contender.compression is None:
        return 0, 0, aside
    ledger = contender.compression._runtime.ledger
    return ledger.codec_seconds - ledger.aside_seconds, ledger.wait_seconds, aside


def take_turns(model: str, rounds: int) -> dict[str, list[Step]]:
    load, recorder = workload.make(model, torch.device("cpu")), Recorder()
    contenders = {method: torch_steps._contender(method, load, hvd, None) for method in METHODS}
    steps: dict[str, list[Step]] = {method: [] for method in METHODS}
    for contender in contenders.values():
        network, *_ = contender.train.args
        next(network.parameters()).register_hook(recorder.note_gradient)
        contender.train(_WARM_UP_STEPS)
    for _ in range(rounds):
        for method, contender in contenders.items():
            hvd.barrier()
            steps[method] += [recorder.record(contender) for _ in range(_TURN_STEPS)][1:]
    return steps


def report(ranks: Sequence[dict[str, list[Step]]]) -> None:
    columns, medians = [], {}
    for method in METHODS:
        steps = list(zip(*(own[method] for own in ranks)))
        steps.sort(key=lambda everyone: sum(step.ended - step.began for step in everyone))
        medians[method], quarter = steps[len(steps) // 2][0], len(steps) // 4
        parts = [step.parts(everyone) for everyone in steps[quarter:-quarter] for step in everyone]
        columns.append({name: statistics.mean(own[name] for own in parts) for name in parts[0]})
    rows = [(name, *(f"{1e3 * own[name]:.1f}" for own in columns)) for name in columns[0]]
    ratios = (f"{own['step'] / columns[0]['step']:.2f}" for own in columns)
    print(format_table([("ms", *METHODS), *rows, ("over no exchange", *ratios)]))
    for method in METHODS[1:]:
        step = medians[method]
        table = [(f"{method}: ms after the last gradient", "started", "taken")]
        for name, times in step.messages.items():
            table.append((name, *(f"{1e3 * (at - step.last_gradient):.0f}" for at in times)))
        print(f"\n{format_table(table)}")


def run_rank(model: str, rounds: int) -> None:
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(hvd.rank())
    with tempfile.TemporaryDirectory() as scratch:
        torch_steps._start_distributed(hvd, torch.device("cpu"), scratch)
        ranks = hvd.allgather_object(take_turns(model, rounds))
        torch.distributed.destroy_process_group()
    if hvd.rank() == 0:
        report(ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wide")
    parser.add_argument("--link", type=links.name_of, default="1gbit")
    parser.add_argument("--hosts", type=hosts.Layout.parse)
    parser.add_argument("--rtt", type=links.rtt_seconds, default="0")
    parser.add_argument("--rounds", type=int, default=12)
    given = parser.parse_args()
    if given.rtt and not given.hosts:
        parser.error("--rtt needs --hosts")
    code = f"import {__spec__.name} as m; m.run_rank({given.model!r}, {given.rounds})"
    launch.run_ranks(given.hosts or 2, ["-c", code], given.link, rtt=given.rtt).check_returncode()


if __name__ == "__main__":
    main()
