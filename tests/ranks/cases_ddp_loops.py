"""What only DDP's loops do: joining, leaving weights unused, and passing optimizers."""

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import assert_same_bits, make, normal

from .routes_torch import Weights, start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SHAPES = {"trunk": (30, 40), "head": (20, 50)}


def job(compression, **how):
    start_distributed()
    model = DistributedDataParallel(Weights(SHAPES), **how)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    attach(compression, model, optimizer)
    return model, optimizer


def step(model, optimizer, number, names=SHAPES):
    optimizer.zero_grad()
    model({name: normal(SHAPES[name], number, RANK) for name in names}).backward()
    optimizer.step()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("by_all", [False, True])
def test_a_join_divides_as_it_was_told(by_all):
    model, optimizer = job(make("none"), find_unused_parameters=not by_all)
    with model.join(divide_by_initial_world_size=by_all):
        for number in range(RANK + 1):
            step(model, optimizer, number)
    sums = [sum(normal((20, 50), n, rank) for rank in range(n, SIZE)) for n in range(SIZE)]
    wanted = sum(total / (SIZE if by_all else SIZE - n) for n, total in enumerate(sums))
    np.testing.assert_allclose(-model.module.head.detach(), wanted, atol=1e-5)


@pytest.mark.parametrize("views", [False, True])
def test_what_is_sent_for_an_unused_weight_comes_with_its_next_gradient(views, tmp_path):
    def train(resumes):
        how = {"find_unused_parameters": True, "gradient_as_bucket_view": views}
        model, optimizer = job(compression := make("topk"), **how)
        step(model, optimizer, 0)
        first = model.module.head.detach().clone()
        for number in range(1, 25):
            step(model, optimizer, number, ["trunk"])
        assert model.module.head.equal(first)
        if resumes:
            hc.save(compression, path := hvd.broadcast_object(tmp_path / "state"))
            hc.load(compression, path)
        optimizer.zero_grad()
        model({name: np.zeros(shape) for name, shape in SHAPES.items()}).backward()
        optimizer.step()
        return model.module.head.detach().numpy()

    wanted = np.mean([normal((20, 50), 0, rank) for rank in range(SIZE)], 0)
    np.testing.assert_allclose(-(head := train(False)), wanted, atol=1e-5)
    assert_same_bits(train(True), head)
    assert_equal_on_all_ranks([head])


def test_another_models_optimizer_is_refused_unless_it_has_master_weights():
    start_distributed()
    other = torch.optim.SGD(Weights(SHAPES).parameters(), 1.0)
    with pytest.raises(ValueError, match="none of this model's weights"):
        attach(hc.OneBit(), DistributedDataParallel(Weights(SHAPES)), other)
    attach(hc.OneBit(), DistributedDataParallel(Weights(SHAPES, "float16")), other)


def test_clipping_gives_the_norm_of_the_exact_mean():
    model, _ = job(make("sketch", ef=False))
    model({name: normal(shape, RANK) for name, shape in SHAPES.items()}).backward()
    exact = [np.mean([normal(s, rank) for rank in range(SIZE)], 0).ravel() for s in SHAPES.values()]
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert norm == pytest.approx(np.linalg.norm(np.concatenate(exact)), rel=0.15)
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 9.0) == pytest.approx(1, rel=1e-3)


def test_a_norm_that_one_rank_logs_leaves_the_ranks_equal_under_a_clip_of_the_loops_own():
    model, optimizer = job(make("sketch"))
    for number in range(8):
        optimizer.zero_grad()
        model({name: normal(shape, number, RANK) for name, shape in SHAPES.items()}).backward()
        if RANK == 0 and number % 5 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad /= norm
        optimizer.step()
    assert torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm() > 1.5
    assert_equal_on_all_ranks(weight.detach() for weight in model.parameters())
