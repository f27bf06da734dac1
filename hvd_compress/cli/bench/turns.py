"""Times methods in turns, so that a change in the machine's speed falls on all alike."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from ...compressors import Auto, Compressor
from ...stats import break_even_gbit
from ...transport.topology import host_name
from ..hosts import Layout, link_bytes
from ..links import bytes_sent
from .report import title

# DDP rebuilds its buckets after one step, and its PowerSGD hook starts after two.
_WARM_UP_STEPS, _AUTO_STEPS = 3, 50
_BYTES = ("wire_bytes", "dense_bytes", "local_bytes")
_COUNTERS = (*_BYTES, "messages", "codec_seconds", "wait_seconds")


@dataclasses.dataclass
class Contender:
    #: Trains for that many steps, and gives the seconds that each took.
    train: Callable[[int], list[float]]
    compression: Compressor | None = None

    def counters(self) -> dict[str, float]:
        stats = self.compression and self.compression.stats()
        return {name: getattr(stats, name) for name in _COUNTERS} if stats else {}


def take_turns(
    hvd: Any, job: Mapping[str, Any], model: str, contenders: Mapping[str, Contender]
) -> list[dict[str, Any]]:
    """A row for each method on rank 0, with figures for one step of one rank.

    On several hosts, the bytes are those of one host.
    """
    names = hvd.allgather_object(host_name())
    hosts = list(dict.fromkeys(names))
    case = {"framework": job["framework"], "model": model, "link": job["link"], "ranks": len(names)}
    if spread := len(hosts) > 1:
        case["hosts"] = str(Layout(tuple(map(hosts.index, names))))

    def say(text: str) -> None:
        if hvd.rank() == 0:
            print(f"{title(case)}: {text}", flush=True)

    def sent_once_all_are_here() -> int:
        hvd.allgather_object(None)
        sent = link_bytes() if spread else bytes_sent()
        hvd.allgather_object(None)
        return sent

    say("warming up")
    for contender in contenders.values():
        contender.train(_AUTO_STEPS if isinstance(contender.compression, Auto) else _WARM_UP_STEPS)
    before = {method: contender.counters() for method, contender in contenders.items()}
    times: dict[str, list[float]] = {method: [] for method in contenders}
    sent = dict.fromkeys(contenders, 0)
    for turn in range(job["rounds"]):
        say(f"round {turn + 1} of {job['rounds']}")
        for method, contender in contenders.items():
            sent[method] -= sent_once_all_are_here()
            times[method] += contender.train(1 + job["steps"])[1:]  # The first meets cold caches.
            sent[method] += sent_once_all_are_here()

    rows, steps = [], job["rounds"] * (1 + job["steps"])
    for method, contender in contenders.items():
        own = {k: (v - before[method][k]) / steps for k, v in contender.counters().items()}
        own["step_seconds"] = statistics.median(times[method])
        own["counted_bytes"] = sent[method] / steps / names.count(host_name())
        everyone = hvd.allgather_object(own)
        row = {**case, "method": method}
        row.update({name: statistics.mean(theirs[name] for theirs in everyone) for name in own})
        for name in own.keys() & {*_BYTES, "counted_bytes"} if spread else ():
            row[name] *= len(names) / len(hosts)
        if row.get("codec_seconds"):
            row["break_even_gbit"] = break_even_gbit(
                row["dense_bytes"], row["wire_bytes"], row["codec_seconds"]
            )
        if isinstance(contender.compression, Auto):
            row["note"] = next((n for n in contender.compression.stats().notes if "Auto" in n), "")
        rows.append(row)
    return rows if hvd.rank() == 0 else []
