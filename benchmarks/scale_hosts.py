"""Bytes at a host's link on several layouts, a cost model fitted to them, and its projection.

python -m benchmarks.scale_hosts [--json FILE]      An existing file is read in place of a new run.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import numpy as np

from hvd_compress import cli
from hvd_compress.cli.bench.methods import DENSE, STACKS
from hvd_compress.stats import format_bytes, format_table

from .scale import BYTES_A_SECOND, HOP_SECONDS, Cost

LEVELS, FLAT = "onebit", "onebit,exchange=sharded,hierarchical=false"


class HostCost(Cost):
    """One step on `hosts` hosts of `each` ranks. Only their links and the hops take time."""

    def rounds(self, method: str, hosts: int, each: int) -> tuple[int, int]:
        """The alltoalls and the allgathers, for coded buckets, the exact one and the two frames."""
        if method == FLAT:
            return self.buckets + 1, self.buckets + 3
        return (math.ceil(self.buckets / each) + 1) * (3 if hosts == 2 else 4), 2

    def leaving(self, method: str, hosts: int, each: int, framing: float) -> float:
        ranks, (alltoalls, allgathers) = hosts * each, self.rounds(method, hosts, each)
        pairs = each * (ranks - each)
        copies = (pairs + ranks - 1) / ranks if method == FLAT else 2 * (hosts - 1) / hosts
        messages = alltoalls * pairs + allgathers * (ranks - 1)
        return (self.coded + self.exact) * copies + framing * messages

    def link_seconds(self, method: str, hosts: int, each: int, framing: float) -> float:
        hops = sum(self.rounds(method, hosts, each)) * (hosts * each - 1)
        return hops * HOP_SECONDS + self.leaving(method, hosts, each, framing) / BYTES_A_SECOND


def fit(rows: list[dict]) -> float:
    """Print the runs beside the model, and give its one free number."""
    cost, ours = HostCost(*STACKS["small"]), [row for row in rows if row["method"] != DENSE]
    dense = {row["hosts"]: row["counted_bytes"] for row in rows if row["method"] == DENSE}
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
        table.append((row["hosts"], "flat" if row["method"] == FLAT else "levels", *sizes, ratio))
    print(format_table(table, 2), f"\nFraming: {framing:.0f} bytes for each message and peer.\n")
    return framing


def project(framing: float) -> None:
    cost = HostCost(*STACKS["wide"])
    table = [("hosts", "dense", "flat", "two levels", "dense ms", "flat ms", "two levels ms")]
    for hosts in (2, 4, 8, 16, 32, 64, 128):
        cases, ranks = [(method, hosts, 8, framing) for method in (FLAT, LEVELS)], 8 * hosts
        sizes = [2 * (ranks - 1) / ranks * cost.dense, *(cost.leaving(*case) for case in cases)]
        times = [cost.dense_seconds(ranks), *(cost.link_seconds(*case) for case in cases)]
        table.append((f"{hosts}x8", *map(format_bytes, sizes), *(f"{1e3 * t:.0f}" for t in times)))
    print("A projection, for the wide model at 1 Gbit/s a host and 50 microseconds a hop:")
    print(format_table(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("bench-scale-hosts.json"))
    path = parser.parse_args().json
    run = "bench --models small --hosts 2x2 2x4 4x2 4x4 --rounds 1 --steps 4 --methods"
    if not path.exists() and cli.main([*run.split(), DENSE, LEVELS, FLAT, "--json", str(path)]):
        raise SystemExit(1)
    project(fit(json.loads(path.read_text())["steps"]))


if __name__ == "__main__":
    main()
