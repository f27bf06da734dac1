"""The time of one meeting of 25M weights after an idle second, under several settings of TCP.

python -m benchmarks.long_link [--links 100mbit 1gbit] [--rtt 50ms]

The settings are made only in the network namespaces of the two hosts that it starts.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from hvd_compress import OneBit
from hvd_compress.cli import hosts, launch, links
from hvd_compress.torch import attach

#: Reno stands for the controls that go by losses, since every kernel allows it in a namespace.
SETTINGS = {
    "Reno": {"congestion_control": "reno", "slow_start_after_idle": "1"},
    "Reno, no slow start": {"congestion_control": "reno", "slow_start_after_idle": "0"},
    "BBR": {"congestion_control": "bbr", "slow_start_after_idle": "1"},
}
_MEETINGS, _WARM_UP = 7, 2


def time_meetings(link: str, name: str) -> None:
    for key, value in SETTINGS[name].items():
        Path(f"/proc/sys/net/ipv4/tcp_{key}").write_text(value)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, init_sync=False)
    attach(compression := OneBit(local_steps=30), model)
    optimizer, times = torch.optim.Adam(model.parameters(), 1e-5), []
    torch.manual_seed(dist.get_rank())
    for _ in range(_WARM_UP + _MEETINGS):
        optimizer.zero_grad()
        model(torch.randn(4, 2048)).square().mean().backward()
        optimizer.step()
        dist.barrier()
        time.sleep(1)
        started = time.perf_counter()
        compression.meet()
        times.append(time.perf_counter() - started)
    if dist.get_rank() == 0:
        timed = times[_WARM_UP:]
        print(f"| {link} | {name} | {statistics.median(timed):.2f} s | {max(timed):.2f} s |")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", type=links.name_of, default=["100mbit", "1gbit"])
    parser.add_argument("--rtt", type=links.rtt_seconds, default="50ms")
    args = parser.parse_args()
    print("| Link | TCP | Median | Longest |\n|---|---|--:|--:|", flush=True)
    for link in args.links:
        for name in SETTINGS:
            code = f"import {__spec__.name} as m; m.time_meetings({link!r}, {name!r})"
            layout = hosts.Layout.parse("2x1")
            done = launch.run_ranks(layout, ["-c", code], link, horovod=False, rtt=args.rtt)
            done.check_returncode()


if __name__ == "__main__":
    main()
