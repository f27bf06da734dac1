"""Bytes and messages at 2 to 16 ranks, a cost model fitted to them, and its projection.

Each rank has a link of its own here. scale_hosts.py does the same for hosts of several ranks.

python -m benchmarks.scale [--json FILE]      An existing file is read in place of a new run.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
from pathlib import Path

import numpy as np

from hvd_compress import OneBit, cli
from hvd_compress.cli.bench.methods import STACKS
from hvd_compress.config.options import DEFAULT_BUCKET_BYTES
from hvd_compress.stats import format_bytes, format_table

EXCHANGES = {f"onebit,exchange={name}": name for name in ("gather", "sharded")}
# What the projection assumes of the network, and the size to which Horovod fuses dense tensors.
HOP_SECONDS, BYTES_A_SECOND, FUSED_BYTES = 50e-6, 125e6, 128 << 20


@dataclasses.dataclass
class Cost:
    """One step of `OneBit` on a stack of square layers, each with three small vectors."""

    layers: int
    width: int
    bucket_bytes: int = DEFAULT_BUCKET_BYTES

    def __post_init__(self) -> None:
        values = self.layers * self.width**2
        self.exact = 4 * 3 * self.layers * self.width
        self.dense = 4 * values + self.exact
        self.coded = OneBit().codec.payload_size(values)
        self.buckets = math.ceil(4 * values / self.bucket_bytes)

    def messages(self, exchange: str, ranks: int) -> int:
        """The coded buckets, the exact one, the roll call and the vote."""
        return self.buckets * (1 if exchange == "gather" else 2) + (1 if ranks == 2 else 2) + 2

    def sent(self, exchange: str, ranks: int, framing: float) -> float:
        ring = 2 * (ranks - 1) / ranks
        payloads = self.coded * (ranks - 1 if exchange == "gather" else ring) + self.exact * ring
        return payloads + framing * self.messages(exchange, ranks) * (ranks - 1)

    def seconds(self, exchange: str, ranks: int, framing: float) -> float:
        hops = self.messages(exchange, ranks) * (ranks - 1)
        return hops * HOP_SECONDS + self.sent(exchange, ranks, framing) / BYTES_A_SECOND

    def dense_seconds(self, ranks: int) -> float:
        hops = 2 * (ranks - 1) * math.ceil(self.dense / FUSED_BYTES)
        return hops * HOP_SECONDS + 2 * (ranks - 1) / ranks * self.dense / BYTES_A_SECOND


def fit(rows: list[dict]) -> float:
    """Print the runs beside the model, and give its one free number."""
    cost, ours = Cost(*STACKS["small"]), [row for row in rows if row["method"] in EXCHANGES]
    dense = {row["ranks"]: row["counted_bytes"] for row in rows if row["method"] == "hvd-none"}
    counted = np.array([row["counted_bytes"] for row in ours])

    def modelled(framing: float) -> np.ndarray:
        return np.array([cost.sent(EXCHANGES[r["method"]], r["ranks"], framing) for r in ours])

    slope = (modelled(1) - modelled(0)) / counted
    framing = float(slope @ (1 - modelled(0) / counted) / (slope @ slope))
    table = [("exchange", "ranks", "messages", "model", "counted", "model", "stats()", "ratio")]
    for row, model in zip(ours, modelled(framing)):
        exchange, ranks = EXCHANGES[row["method"]], row["ranks"]
        counts = ranks, round(row["messages"]), cost.messages(exchange, ranks)
        sizes = (
            f"{size / 1e3:.0f} kB" for size in (row["counted_bytes"], model, row["wire_bytes"])
        )
        table.append(
            (exchange, *map(str, counts), *sizes, f"{dense[ranks] / row['counted_bytes']:.1f}")
        )
    print(format_table(table), f"\nFraming: {framing:.0f} bytes for each message and peer.\n")
    return framing


def project(framing: float) -> None:
    cost, fused = Cost(*STACKS["wide"]), Cost(*STACKS["wide"], bucket_bytes=FUSED_BYTES)
    table = [("ranks", "sent", "dense ms", "gather ms", "sharded ms", "sharded, one bucket")]
    for ranks in (16, 64, 128, 256, 512, 1024):
        times = [cost.seconds(exchange, ranks, framing) for exchange in EXCHANGES.values()]
        times = [cost.dense_seconds(ranks), *times, fused.seconds("sharded", ranks, framing)]
        sent = format_bytes(cost.sent("sharded", ranks, framing))
        table.append((str(ranks), sent, *(f"{1e3 * seconds:.0f}" for seconds in times)))
    even = next(
        n for n in range(2, 1 << 20) if cost.seconds("sharded", n, framing) > cost.dense_seconds(n)
    )
    print("A projection, for the wide model at 1 Gbit/s and 50 microseconds a hop:")
    print(format_table(table), f"\nThe sharded exchange is slower than dense from {even} ranks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("bench-scale.json"))
    path = parser.parse_args().json
    run = "bench --models small --ranks 2 4 8 16 --rounds 1 --steps 9 --methods hvd-none"
    if not path.exists() and cli.main([*run.split(), *EXCHANGES, "--json", str(path)]):
        raise SystemExit(1)
    project(fit(json.loads(path.read_text())["steps"]))


if __name__ == "__main__":
    main()
