"""Loops that know nothing of compression, unless they are given a function to `attach` with."""

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import normal
from tests.trainers import SIZE, Job, Network


def train(model, optimizer, backward=torch.Tensor.backward):
    for step in range(3):
        optimizer.zero_grad()
        backward(model(torch.from_numpy(normal((4, 48), step, dist.get_rank())))["loss"])
        optimizer.step()
    return Job(None).end(model, None).weights


def replicas():
    return init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))


def plain(distribute):
    def loop(attach=None):
        model = distribute(Network())
        optimizer = torch.optim.AdamW(model.parameters())
        if attach:
            attach(model, optimizer)
        return train(model, optimizer)

    return loop


def under_fabric(early, sharded=False):
    def loop(attach=None):
        shard = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh), 2, 1)
        fabric = lightning.Fabric(
            accelerator="cpu", strategy=shard if sharded else "ddp", devices=SIZE
        )
        fabric.launch()
        if attach and early:
            attach(fabric)
        model = fabric.setup_module(Network())
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        if attach and not early:
            attach(model, optimizer)
        return train(model, optimizer, fabric.backward)

    return loop


LOOPS = {
    "ddp": plain(DistributedDataParallel),
    "compiled": plain(lambda model: torch.compile(DistributedDataParallel(model), backend="eager")),
    "replicate": plain(replicate),
    "fsdp": plain(lambda model: fully_shard(model, mesh=replicas())),
    "fabric-before": under_fabric(early=True),
    "fabric-after": under_fabric(early=False),
    "fabric-fsdp": under_fabric(early=True, sharded=True),
}
