"""Times methods in turns, so that a change in the machine's speed falls on all alike."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from ...compressors import Auto, Compressor
from ...stats import break_even_gbit
from ...transport.topology import host_name
from ..hosts import Layout, link_bytes
from ..links import bytes_sent
from .report import title

#: Unless the job counts its own, a method gets these turns of these steps, or what fits the time.
ROUNDS, STEPS, SECONDS = 4, 4, 15
_WARM_UP_STEPS, _AUTO_STEPS = 3, 50
_BYTES = ("wire_bytes", "dense_bytes", "local_bytes")
_COUNTERS = (*_BYTES, "messages", "codec_seconds", "wait_seconds")


@dataclasses.dataclass
class Contender:
    #: Trains for that many steps, and gives the seconds that each took.
    train: Callable[[int], list[float]]
    compression: Compressor | None = None
    #: Whether its first step does the same work as the later ones.
    steady: bool = False

    @property
    def period(self) -> int:
        """Under local steps, a time is the mean of this many, with their meeting."""
        return (self.compression and self.compression.get_config()["local_steps"]) or 1

    def meet(self) -> None:
        if self.compression:
            self.compression.meet()

    def counters(self) -> dict[str, float]:
        stats = self.compression and self.compression.stats()
        return {name: getattr(stats, name) for name in _COUNTERS} if stats else {}


def layout_of(hvd: Any) -> Layout:
    names = hvd.allgather_object(host_name())
    return Layout(tuple(map(list(dict.fromkeys(names)).index, names)))


def take_turns(
    hvd: Any, job: Mapping[str, Any], model: str, contenders: Mapping[str, Contender]
) -> list[dict[str, Any]]:
    """A row for each method on rank 0, with figures for one step of one rank.

    On several hosts, the bytes are those of one host.
    """
    layout = layout_of(hvd)
    ranks, sizes = len(layout.hosts), layout.sizes
    case = {"framework": job["framework"], "model": model, "link": job["link"], "ranks": ranks}
    if spread := len(sizes) > 1:
        case["hosts"] = str(layout)
    if job["rtt"]:
        case["rtt_seconds"] = job["rtt"]
    rounds, turn_steps = job["rounds"] or ROUNDS, 1 + (job["steps"] or STEPS)
    limit = math.inf if job["rounds"] or job["steps"] else SECONDS

    def say(text: str) -> None:
        if hvd.rank() == 0:
            print(f"{title(case)}: {text}", flush=True)

    def sent_once_all_are_here() -> int:
        hvd.allgather_object(None)
        sent = link_bytes() if spread else bytes_sent()
        hvd.allgather_object(None)
        return sent

    def slowest(seconds: float) -> float:
        """Ranks must agree on each count of steps, so they go by one time."""
        return float(max(hvd.allgather_object(seconds)))

    def warm_up(contender: Contender) -> float:
        """Gives the seconds of a step. One step warms up a slow method that is steady."""
        first = slowest(contender.train(1)[0])
        contender.meet()
        if contender.steady and first * turn_steps > limit:
            return first
        steps = _AUTO_STEPS if isinstance(contender.compression, Auto) else _WARM_UP_STEPS
        return slowest(min(contender.train(steps - 1)))

    pace = {}
    for method, contender in contenders.items():
        say(f"warming up {method}")
        pace[method] = warm_up(contender)
        contender.meet()
    before = {method: contender.counters() for method, contender in contenders.items()}
    times: dict[str, list[float]] = {method: [] for method in contenders}
    sent, taken = dict.fromkeys(contenders, 0), dict.fromkeys(contenders, 0)
    for turn in range(rounds):
        say(f"round {turn + 1} of {rounds}")
        for method, contender in contenders.items():
            count = int(min(turn_steps, limit / pace[method] - taken[method]))
            if count < 2 and taken[method]:
                continue
            sent[method] -= sent_once_all_are_here()
            period = contender.period
            seconds = contender.train(-(-max(count, 1) // period) * period)
            sent[method] += sent_once_all_are_here()
            taken[method] += len(seconds)
            if period > 1:
                starts = range(0, len(seconds), period)
                times[method] += [statistics.mean(seconds[at : at + period]) for at in starts]
            else:  # The first step meets cold caches and idle links.
                times[method] += seconds[1:] or seconds

    rows = []
    for method, contender in contenders.items():
        steps = taken[method]
        own = {k: (v - before[method][k]) / steps for k, v in contender.counters().items()}
        own["step_seconds"] = statistics.median(times[method])
        own["counted_bytes"] = sent[method] / steps / sizes[layout.hosts[hvd.rank()]]
        everyone = hvd.allgather_object(own)
        row = {**case, "method": method, "timed_steps": len(times[method]) * contender.period}
        row.update({name: statistics.mean(theirs[name] for theirs in everyone) for name in own})
        for name in own.keys() & {*_BYTES, "counted_bytes"} if spread else ():
            row[name] *= ranks / len(sizes)
        if row.get("codec_seconds"):
            row["break_even_gbit"] = break_even_gbit(
                row["dense_bytes"], row["wire_bytes"], row["codec_seconds"]
            )
        if isinstance(contender.compression, Auto):
            row["note"] = next((n for n in contender.compression.stats().notes if "Auto" in n), "")
        rows.append(row)
    return rows if hvd.rank() == 0 else []
