"""An adaptive optimizer's second moment is as large as dense training's, despite the noise."""

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import make, normal

from .routes_torch import Weights, start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SHAPES, STEPS = {"first": (64, 128), "second": (64, 128)}, 40


def inflations(compression, ddp=False, kind=torch.optim.AdamW, passes=1, scaler=None, **options):
    """Each weight's mean second moment, over that of exact means of the same gradients."""
    model = weights = Weights(SHAPES)
    optimizer = kind(weights.parameters(), betas=(0.9, 0.95), **options)
    if ddp:
        start_distributed()
        attach(compression, model := DistributedDataParallel(weights), optimizer)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, weights.named_parameters(), compression)
    for step in range(STEPS):
        optimizer.zero_grad()
        for number in range(passes):
            loss = model(
                {name: normal(shape, step, number, RANK) for name, shape in SHAPES.items()}
            )
            overflows = step == STEPS - 3 and RANK == 0
            (scaler.scale(loss * (torch.inf if overflows else 1)) if scaler else loss).backward()
        scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
    moments = [optimizer.state[weight]["exp_avg_sq"] for weight in weights.parameters()]
    assert_equal_on_all_ranks([moment.numpy() for moment in moments])
    return [float(moment.mean()) / (1 - 0.95**STEPS) * SIZE / passes for moment in moments]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("ddp", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("onebit", {}), ("onebit", {"ef": False}), ("sketch", {})]
)
def test_the_moment_is_dense_trainings(name, options, ddp):
    """A sketch's gain stops short of its noise."""
    compression = make(name, **options)
    wanted = [1.08, 1.7][SIZE - 2] if name == "sketch" else 1
    assert inflations(compression, ddp) == pytest.approx([wanted] * 2, rel=0.06)
    assert "keep dense training's learning rate" in str(compression.stats())


@pytest.mark.parametrize(
    ("config", "how"),
    [
        ({}, {"kind": torch.optim.Adam, "weight_decay": 0.01, "amsgrad": True}),
        ({}, {"kind": type("Subclass", (torch.optim.NAdam,), {})}),
        ({"weight_decay": 0.01}, {"weight_decay": 0}),
    ],
)
def test_so_it_is_for_other_optimizers_of_horovod(config, how):
    assert inflations(make("onebit", **config), **how) == pytest.approx([1, 1], abs=0.04)


def test_a_sharded_optimizer_gets_the_gain_once():
    start_distributed()
    model = DistributedDataParallel(Weights(SHAPES))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1.0)
    attach(make("onebit"), model, optimizer)
    model({name: normal(shape, RANK) for name, shape in SHAPES.items()}).backward()
    optimizer.step()
    # Adam's first step is as long as its rate, whatever the gradient.
    assert [float(w.detach().abs().median()) for w in model.parameters()] == pytest.approx(
        [1.31] * 2
    )
    assert optimizer.param_groups[0]["lr"] == 1


def test_a_sum_of_means_has_less_noise_to_correct():
    assert inflations(make("onebit"), ddp=True, passes=4) == pytest.approx([1, 1], abs=0.04)


def test_exact_first_steps_are_left_alone():
    assert inflations(make("onebit", warmup_steps=STEPS - 5)) == pytest.approx([1, 1], abs=0.03)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it cannot scale on a CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_and_a_skipped_step_do_not_disturb_it(fused):
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=7)
    got = inflations(make("onebit", loss_scale=scaler), ddp=True, scaler=scaler, fused=fused)
    assert got == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("config", [{"adam_correction": False}, {"version": 1}])
def test_where_it_is_not_corrected_the_stats_give_the_rate(config):
    compression = hc.from_config({"compressor": "onebit", "min_bytes": 0, **config})
    assert inflations(compression) == pytest.approx([1.7, 1.7], abs=0.04)
    assert "learning rate by about 1.3" in str(compression.stats())
