"""Momentum, decay, learning rates, loss scales and steps that are not finite."""

import numpy as np
import pytest
import torch

from tests.support import CONFIGS, MAIN, assert_same_bits, make, relative_error

from .job import Job, assert_same_means, mean_of

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*saves far less than it can")


@pytest.mark.parametrize("options", [{}, {"exclude": "*"}, {"warmup_steps": 3}])
def test_lossless_momentum_and_decay_are_nesterov_sgd(options):
    job = Job(lambda: make("none", momentum=0.9, weight_decay=0.1, **options), 3)
    weights = job.draw(99)[0]
    theirs = torch.tensor(weights["matrix"])
    optimizer = torch.optim.SGD([theirs], 0.1, 0.9, weight_decay=0.1, nesterov=True)
    for step in range(6):
        weights["matrix"] -= 0.1 * job.step(job.draw(step), weights)["matrix"]
        theirs.grad = torch.tensor(mean_of(job.draw(step)))
        optimizer.step()
    np.testing.assert_allclose(weights["matrix"], theirs, atol=1e-5)


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_corrected_feedback_conserves_the_update_through_a_zero_rate(name):
    job = Job(lambda: make(name, ef="corrected"), 5)
    applied = wanted = 0
    for step, rate in enumerate([0, 1, 0.3, 0, 0, 2, 0.01]):
        applied += rate * job.step(job.draw(step), rate=rate)["matrix"]
        wanted += rate * mean_of(job.draw(step))
    assert relative_error(applied + job.pending(), wanted) < 1e-5


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("name", [name for name in MAIN if name != "fp16"] + ["bf16"])
def test_state_follows_the_loss_scale(name, ranks):
    options = {"momentum": 0.9, "weight_decay": 0.01, "ef": True}
    fixed, moving = (Job(lambda: make(name, **options), ranks) for _ in range(2))
    weights = fixed.draw(99)[0]
    for step, scale in enumerate([1024, 1024, 512, 512, 4096, 1]):
        scaled = [{n: g * scale for n, g in own.items()} for own in fixed.draw(step)]
        got = moving.step(scaled, weights, scale=scale)["matrix"] / scale
        assert_same_bits(got, fixed.step(fixed.draw(step), weights)["matrix"])


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize(("where", "bad"), [("matrix", np.inf), ("vector", np.nan)])
@pytest.mark.parametrize("name", CONFIGS)
def test_an_overflow_reaches_all_ranks_and_leaves_no_trace(name, where, bad, ranks):
    """Two jobs whose overflowing steps differ in every value must be alike afterwards."""
    options = {"momentum": 0.9, "weight_decay": 0.1, "ef": True, "bucket_bytes": 8000}
    results = []
    for variant in (50, 60):
        job = Job(lambda: make(name, **options, exclude="vector"), ranks)
        weights = job.draw(99)[0]
        for step in range(2):
            job.step(job.draw(step), weights)
        before = job.compressors[0].state_dict()["tensors"]["matrix"]["arrays"]
        gradients = job.draw(variant)
        gradients[-1][where].flat[variant] = bad
        assert not np.isfinite(job.step(gradients, weights)[where]).all() and not job.finite
        after = job.compressors[0].state_dict()["tensors"]["matrix"]["arrays"]
        for kept in {"momentum", "decay", "factor"} & set(before):
            assert_same_bits(after[kept], before[kept])
        results.append(job.step(job.draw(3), weights))
        assert job.finite and job.compressors[0].stats().skipped_steps == 1
    assert_same_means(*results)


@pytest.mark.parametrize("name", ["onebit", "quantize-4", "topk", "powersgd"])
@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_tiny_and_huge_gradients_are_coded_like_any_other(name, size):
    plain, odd = Job(lambda: make(name)), Job(lambda: make(name))
    size = 2.0 ** round(np.log2(size))
    for step in range(3):
        got = odd.step([{n: g * size for n, g in own.items()} for own in odd.draw(step)])
        assert_same_bits(got["matrix"] / size, plain.step(plain.draw(step))["matrix"])
