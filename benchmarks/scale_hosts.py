"""Bytes at a host's link on several layouts, a cost model fitted to them, and its projection.

python -m benchmarks.scale_hosts [--ddp] [--json FILE]

An existing file is read in place of a new run. Without --ddp, the ranks use Horovod.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import numpy as np

from hvd_compress import cli
from hvd_compress.cli.bench.methods import DENSE, STACKS
from hvd_compress.plan.parts import exact_columns
from hvd_compress.stats import format_bytes, format_table

from .scale import BYTES_A_SECOND, HOP_SECONDS, Cost

LEVELS, FLAT = "onebit", "onebit,exchange=sharded,hierarchical=false"
DDP_DENSE, DDP_LEVELS = "ddp", "ddp:onebit"
LABELS = {FLAT: "flat", LEVELS: "two levels", DDP_LEVELS: "two levels"}
# A rank's roll call and vote.
FRAME_BYTES = 32


class HostCost(Cost):
    """One step on `hosts` hosts of `each` ranks. Only their links and the hops take time."""

    def rounds(self, method: str, hosts: int, each: int) -> tuple[int, int]:
        """The alltoalls and the allgathers, for coded buckets, the exact one and the two frames."""
        if method == FLAT:
            return self.buckets + 1, self.buckets + 3
        return (math.ceil(self.buckets / each) + 1) * (3 if hosts == 2 else 4), 2

    def crossings(self, hosts: int, each: int) -> int:
        """Under DDP, the messages that the busiest rank sends to each other host."""
        return (math.ceil(self.buckets / each) + 1) * (1 if hosts == 2 else 2) + 2

    def messages_to_a_host(self, hosts: int, each: int) -> int:
        """Under DDP, from all ranks of another. Few of them have a part of the exact bucket."""
        idle = each - exact_columns(self.exact, hosts, each)
        return each * self.crossings(hosts, each) - idle * (1 if hosts == 2 else 2)

    def leaving(self, method: str, hosts: int, each: int, framing: float) -> float:
        if method == DDP_LEVELS:
            headers = framing * self.messages_to_a_host(hosts, each) + FRAME_BYTES * each
            return (2 * (self.coded + self.exact) / hosts + headers) * (hosts - 1)
        ranks, (alltoalls, allgathers) = hosts * each, self.rounds(method, hosts, each)
        pairs = each * (ranks - each)
        copies = (pairs + ranks - 1) / ranks if method == FLAT else 2 * (hosts - 1) / hosts
        messages = alltoalls * pairs + allgathers * (ranks - 1)
        return (self.coded + self.exact) * copies + framing * messages

    def link_seconds(self, method: str, hosts: int, each: int, framing: float) -> float:
        hops = sum(self.rounds(method, hosts, each)) * (hosts * each - 1)
        if method == DDP_LEVELS:
            hops = self.crossings(hosts, each) * (hosts - 1)
        return hops * HOP_SECONDS + self.leaving(method, hosts, each, framing) / BYTES_A_SECOND


def fit(rows: list[dict]) -> float:
    """Print the runs beside the model, and give its one free number."""
    cost, ours = HostCost(*STACKS["small"]), [row for row in rows if row["method"] in LABELS]
    dense = {row["hosts"]: row["counted_bytes"] for row in rows if row not in ours}
    counted = np.array([row["counted_bytes"] for row in ours])

    def modelled(framing: float) -> np.ndarray:
        cases = [(row["method"], *map(int, row["hosts"].split("x"))) for row in ours]
        return np.array([cost.leaving(*case, framing) for case in cases])

    slope = (modelled(1) - modelled(0)) / counted
    framing = float(slope @ (1 - modelled(0) / counted) / (slope @ slope))
    table = [("hosts", "exchange", "counted", "model", "stats()", "ratio")]
    for row, model in zip(ours, modelled(framing)):
        sizes = (f"{n / 1e3:.0f} kB" for n in (row["counted_bytes"], model, row["wire_bytes"]))
        ratio = f"{dense[row['hosts']] / row['counted_bytes']:.1f}"
        table.append((row["hosts"], LABELS[row["method"]], *sizes, ratio))
    print(format_table(table, 2), f"\nFraming: {framing:.0f} bytes for each message and peer.\n")
    return framing


def project(framing: float, methods: list[str]) -> None:
    cost = HostCost(*STACKS["wide"])
    names = ["dense", *map(LABELS.__getitem__, methods)]
    table = [("hosts", *names, *(f"{name} ms" for name in names))]
    for hosts in (2, 4, 8, 16, 32, 64, 128):
        cases, ranks = [(method, hosts, 8, framing) for method in methods], 8 * hosts
        sizes = [2 * (ranks - 1) / ranks * cost.dense, *(cost.leaving(*case) for case in cases)]
        times = [cost.dense_seconds(ranks), *(cost.link_seconds(*case) for case in cases)]
        table.append((f"{hosts}x8", *map(format_bytes, sizes), *(f"{1e3 * t:.0f}" for t in times)))
    print("A projection, for the wide model at 1 Gbit/s a host and 50 microseconds a hop:")
    print(format_table(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddp", action="store_true")
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    path = given.json or Path(f"bench-scale-hosts{'-ddp' * given.ddp}.json")
    dense, *methods = (DDP_DENSE, DDP_LEVELS) if given.ddp else (DENSE, FLAT, LEVELS)
    run = "bench --models small --hosts 2x2 2x4 4x2 4x4 --rounds 1 --steps 4 --methods"
    if not path.exists() and cli.main([*run.split(), dense, *methods, "--json", str(path)]):
        raise SystemExit(1)
    project(fit(json.loads(path.read_text())["steps"]), methods)


if __name__ == "__main__":
    main()
