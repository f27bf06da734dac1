"""Meshes beyond FSDP2's own two dimensions: with tensor parallelism, and with replicas alone."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import FIXTURES, make, relative_error

from . import fsdp_world as world
from .fsdp_world import RANK, SIZE, assert_close, assert_identical, everyones, weights


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2, SIZE // 4, 2), mesh_dim_names=("replicate", "shard", "tp"))


class Block(nn.Module):
    """Tensor parallelism splits the first two layers, but for one bias. It has none of the head."""

    def __init__(self, wide=262, narrow=99):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(48, wide), nn.Linear(wide, narrow)
        self.head = nn.Linear(narrow, 8)

    def forward(self, x):
        return self.head(self.down(self.up(x).tanh())).clone()


def job(compression=None, split=True, start=(), widths=()):
    model = Block(*widths)
    for parameter, values in zip(model.parameters(), start):
        parameter.data.copy_(torch.from_numpy(values))
    if split:
        parallelize_module(
            model, mesh()["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    fully_shard(model, mesh=mesh()["replicate", "shard"] if split else world.mesh())
    optimizer = torch.optim.SGD(model.parameters(), 0.2, foreach=False)
    if compression:
        attach(compression, model, optimizer)
    return model, optimizer


def backward(model, step, gain=1):
    (gain * world.loss(model, step, RANK // 2)).backward()
    nn.utils.clip_grad_norm_([*model.up.parameters(), *model.down.parameters()], 0.5, foreach=False)


def train(job, steps):
    return world.train(*job, steps, backward)


def test_a_lossless_codec_gives_what_fsdp_gives():
    assert_close(train(job(make("none")), range(3)), train(job(), range(3)))


@pytest.mark.parametrize("name", ["onebit", "powersgd-batched"])
def test_split_weights_are_coded_and_copies_stay_equal(name):
    got, dense = train(job(compression := make(name)), range(12)), train(job(), range(12))
    world.assert_equal_on_all_ranks(got)
    first = weights(Block())
    assert 0 < relative_error(got[0] - first[0], dense[0] - first[0]) < 0.9
    tensors = compression.stats().tensors
    copied = {key for key in tensors if tensors[key].method == "exact: not split"}
    assert copied == {"down.bias", "head.weight", "head.bias"} and tensors["up.weight"].ratio > 4


def test_an_overflow_in_one_part_is_seen_in_all():
    model, _ = job(compression := make("onebit"))
    backward(model, 0, np.inf if RANK == 0 else 1)
    assert compression.stats().skipped_steps == 1


def drift(model, optimizer):
    """How far the state alone moves the weights. With no new gradient, all is sent in time."""

    def idle(model, step):
        (0 * model(torch.ones(2, 48))).sum().backward()

    before, after = weights(model), world.train(model, optimizer, range(16), idle)
    return [late - early for late, early in zip(after, before)]


def test_one_file_resumes_bit_equal_and_keeps_the_pending_mean_on_a_plain_mesh(tmp_path):
    path, made = tmp_path / "state", [make("topk", k=0.25, momentum=0.5) for _ in range(3)]
    start = train(straight := job(made[0]), range(3))
    resumed, plain = job(made[1], start=start), job(made[2], split=False, start=start)
    hc.save(made[0], path)
    assert everyones(path.exists()) == [True] + [False] * (SIZE - 1)
    for compression in made[1:]:
        hc.load(compression, path)
    sums = [drift(*each) for each in (straight, resumed, plain)]
    assert_identical(sums[1], sums[0])
    assert_close(sums[2], sums[0], 2e-5)
    assert all(abs(total).max() > 1e-4 for total in sums[0])


def test_format_4_with_tensor_parallelism_opens_whole():
    stored, compression = np.load(FIXTURES / "split-4.npz"), make("topk", k=0.25, momentum=0.5)
    start, wanted = ([stored[f"{kind}-{i}"] for i in range(6)] for kind in ("weight", "drift"))
    resumed = job(compression, start=start, widths=(10, 9))
    hc.load(compression, FIXTURES / "split-4.hvdc")
    assert_close(drift(*resumed), wanted, 1e-6)
    assert all(abs(total).max() > 1e-4 for total in wanted)


def test_replicate_on_a_mesh_of_replicas_alone():
    def run(compression):
        model = replicate(world.Network(), mesh=init_device_mesh("cpu", (SIZE,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if compression:
            attach(compression, model, optimizer)
        return world.train(model, optimizer, range(3))

    assert_close(run(make("none")), run(None))
    world.assert_equal_on_all_ranks(run(compression := hc.OneBit()))
    assert compression.stats().ratio > 10
