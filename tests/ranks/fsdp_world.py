"""The job, the model and the loops of cases_fsdp.py. It needs no Horovod.

The legacy stack uses it too, and has no FSDP2 to import.
"""

import datetime
import functools

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from hvd_compress.torch import attach
from tests.support import assert_same_bits, normal

if not dist.is_initialized():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()


@functools.cache
def mesh(replicas=2):
    from torch.distributed.device_mesh import init_device_mesh

    shape = replicas, SIZE // replicas
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))


class Network(nn.Module):
    """No weight divides evenly by rows, and the last layer leaves a shard empty."""

    def __init__(self, width=65, hidden=131):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(48, width), nn.Linear(width, hidden)
        self.head, self.spare = nn.Linear(hidden, 1), nn.Linear(hidden, 1)

    def forward(self, x, spare=False):
        x = self.second(self.first(x).tanh()).tanh()
        return (self.spare if spare else self.head)(x).clone()


def shard(model, on=None, **how):
    from torch.distributed.fsdp import fully_shard

    for module in (model.first, model.second, model):
        fully_shard(module, mesh=on or mesh(), **how)
    return model


def job(compression=None, model=None, **how):
    """A sharded model and its optimizer. Without `compression` it is plain FSDP."""
    model = shard(model or Network(), **how)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    if compression:
        attach(compression, model, optimizer)
    return model, optimizer


def loss(model, step, rank=RANK, **how):
    x = torch.from_numpy(normal((16, 48), step, rank))
    return (model(x, **how).float() - x[:, :4].sum(1, keepdim=True).sin()).square().mean()


def train(model, optimizer, steps, backward=lambda model, step: loss(model, step).backward()):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
    return weights(model)


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().float().numpy().copy()


def weights(model):
    return [whole(parameter) for parameter in model.parameters()]


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def everyones(value):
    values = [None] * SIZE
    dist.all_gather_object(values, value)
    return values


def assert_close(got, wanted, tolerance=1e-5):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_identical(got, wanted):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted):
        assert_same_bits(ours, theirs)


def assert_equal_on_all_ranks(arrays):
    for theirs in everyones(arrays):
        assert_identical(theirs, arrays)
