"""Bytes at a host's link, and the loss, for FSDP2 with and without `attach`.

python -m benchmarks.fsdp [--layout 2x2] [--model text] [--steps 300] [--seed 0]

It lays the ranks out as hosts made of namespaces, and shards the model within each host.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hvd_compress import OneBit
from hvd_compress.cli import hosts
from hvd_compress.cli.bench.torch_models import MODELS
from hvd_compress.torch import attach

from .convergence.tasks import TASKS


def link_bytes() -> int:
    dist.barrier()
    sent = hosts.link_bytes()
    dist.barrier()
    return sent


def train(args: argparse.Namespace, mesh: DeviceMesh, compressed: bool) -> dict[str, float]:
    """The bytes that leave the first host in a step after the first, and the held-out loss."""
    task, text = TASKS["text"], args.model == "text"
    torch.manual_seed(args.seed)
    model, batch = (task.model(), None) if text else MODELS[args.model]()
    policy = MixedPrecisionPolicy(torch.bfloat16 if args.bf16 else None)
    layers = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), args.rate)
    if compressed:
        attach(OneBit(min_bytes=args.min_bytes, adam_correction=False), model, optimizer)
    for step in range(args.steps):
        optimizer.param_groups[0]["lr"] = args.rate * task.schedule((step + 0.5) / args.steps)
        optimizer.zero_grad()
        if text:
            own = task.batch(args.seed, step, dist.get_rank(), dist.get_world_size())
            task.loss(model, *own).backward()
        else:
            model(batch).square().mean().backward()
        optimizer.step()
        if step == 0:
            before = link_bytes()
    result = {"bytes": (link_bytes() - before) / (args.steps - 1)}
    with torch.no_grad():
        return {**result, "loss": task.score(model)} if text else result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", type=hosts.Layout.parse, default="2x2")
    parser.add_argument("--model", choices=["text", *MODELS], default="text")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=0.012)
    parser.add_argument("--min-bytes", type=int, default=65536)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true", help="compute and reduce in bfloat16")
    args = parser.parse_args()
    if args.steps < 2 or len(set(args.layout.sizes)) > 1 or not args.layout.in_blocks:
        parser.error("it needs at least 2 steps, and a layout such as 2x2")
    if "RANK" not in os.environ:
        command = hosts.command(args.layout, ["-m", "benchmarks.fsdp", *sys.argv[1:]], "torch")
        sys.exit(subprocess.run(command).returncode)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    shape = len(args.layout.sizes), args.layout.sizes[0]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    dense, ours = (train(args, mesh, compressed) for compressed in (False, True))
    if dist.get_rank() == 0:
        print(json.dumps({"dense": dense, "onebit": ours, "ratio": dense["bytes"] / ours["bytes"]}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
