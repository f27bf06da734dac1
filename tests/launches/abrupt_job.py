"""Short DDP jobs that end right after a backward pass or within one, and destroy no group."""

import contextlib
import os
import sys
import tempfile

import torch
import torch._dynamo  # Each job would import it by itself.
import torch.distributed as dist

from hvd_compress import OneBit
from hvd_compress.torch import attach


def train(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(128, 128))
    attach(OneBit(), model)
    for _ in range(2):
        model(torch.randn(4, 128)).sum().backward()
    sys.exit()


def give_up(rank, folder):
    """Rank 0 leaves a thread that waits for rank 1's first round."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    attach(OneBit(exchange="sharded", bucket_bytes=2**16), model)
    for step in range(3):
        if step == 2:
            layers[2 * rank].weight.register_hook(lambda gradient: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            model(torch.randn(4, 128)).sum().backward()
    dist.barrier()
    sys.exit()


sys.setswitchinterval(5)  # Gloo's threads then get their turn only when this one waits.
for job in [train] * 6 + [give_up] * 2:
    folder = tempfile.mkdtemp(dir=sys.argv[1])
    ranks = [os.fork() or job(rank, folder) for rank in range(2)]
    assert [os.waitpid(rank, 0)[1] for rank in ranks] == [0, 0]
