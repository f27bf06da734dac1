"""Adam's second moment keeps little of the inflation that the codec's noise would give it."""

import contextlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import make, normal

from .routes_torch import Weights, start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SHAPES, STEPS = {"coded": (64, 128), "exact": (64, 128)}, 40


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
    ("name", "options", "left"),
    [
        ("onebit", {}, (1.02, 1.17)),
        ("onebit", {"ef": False}, (1.01, 1.1)),
        ("sketch", {}, (1.85, 2.4)),
    ],
)
def test_coded_weights_are_corrected_and_exact_ones_are_not(name, options, left, ddp):
    """This beta2 averages only about 20 steps, so the floor keeps some of the noise."""
    compression = make(name, exclude="exact", **options)
    with contextlib.nullcontext() if RANK else pytest.warns(UserWarning, match="`exclude`"):
        coded, exact = inflations(compression, ddp)
    assert coded == pytest.approx(left[SIZE - 2], rel=0.15 if name == "sketch" else 0.04)
    assert exact == pytest.approx(1, abs=0.02)
    assert "keep dense training's learning rate" in (text := str(compression.stats()))
    assert ("try 1.5 times" in text) == (name == "sketch")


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


@pytest.mark.parametrize(
    ("config", "how"),
    [
        ({"adam_correction": False}, {}),
        ({"version": 1}, {}),
        ({}, {"kind": torch.optim.Adam, "weight_decay": 0.01}),
        ({}, {"kind": torch.optim.NAdam}),
        ({}, {"kind": type("Subclass", (torch.optim.AdamW,), {})}),
        ({}, {"amsgrad": True}),
        ({"weight_decay": 0.01}, {"weight_decay": 0}),
    ],
)
def test_where_it_is_not_corrected_the_stats_give_the_rate(config, how):
    compression = hc.from_config({"compressor": "onebit", "min_bytes": 0, **config})
    assert inflations(compression, **how) == pytest.approx([1.7, 1.7], abs=0.04)
    assert "learning rate by about 1.2" in str(compression.stats())
