"""Short DDP jobs that end right after a backward pass, with no `destroy_process_group`."""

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


sys.setswitchinterval(5)  # Gloo's threads then get their turn only when this one waits.
for _ in range(8):
    folder = tempfile.mkdtemp(dir=sys.argv[1])
    ranks = [os.fork() or train(rank, folder) for rank in range(2)]
    assert [os.waitpid(rank, 0)[1] for rank in ranks] == [0, 0]
