"""The ranks that `torchrun` started, behind the few calls of Horovod's that the commands use."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist


class TorchRanks:
    def __init__(self) -> None:
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.rank, self.size = dist.get_rank, dist.get_world_size
        self.shutdown = dist.destroy_process_group

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def local_size(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size()))

    def allgather_object(self, value: object) -> list[object]:
        values: list[object] = [None] * self.size()
        dist.all_gather_object(values, value)
        return values
