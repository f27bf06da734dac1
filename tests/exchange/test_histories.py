"""No history of gradients or rates leaves a codec stuck, or its residual growing."""

import numpy as np
import pytest

import hvd_compress as hc
from hvd_compress.policies.rules import OptimizerTraits
from tests.support import make, normal, relative_error

from .job import Job

SHAPE = (64, 64)


def low_rank(rank, seed):
    return normal((64, rank), seed) @ normal((rank, 64), seed, 1)


def repeat(job, gradients, steps):
    return [job.step([{"w": g} for g in gradients])["w"] for _ in range(steps)]


PASTS = {
    "rank one": np.outer(normal(64, 5), np.ones(64)),
    "zero": np.zeros(SHAPE),
    "half of the columns": low_rank(4, 6) * (np.arange(64) < 32),
    "one value": np.eye(1, 64 * 64, 70).reshape(SHAPE),
}


@pytest.mark.parametrize("past", PASTS)
@pytest.mark.parametrize("batched", [False, True])
def test_power_sgd_finds_a_gradient_of_its_rank_after_any_past(batched, past):
    job = Job(lambda: hc.PowerSGD(4, batched=batched, min_bytes=0), 2, {"w": SHAPE})
    repeat(job, [PASTS[past]] * 2, 4)
    x = low_rank(4, 0) * ((np.arange(64) >= 32) if "columns" in past else 1)
    assert relative_error(repeat(job, [x, x], 40)[-1], x) < 0.01


@pytest.mark.parametrize("past", ["zero", "half of the columns", "one value"])
@pytest.mark.parametrize("name", ["onebit", "onebit-plain", "quantize-2", "topk", "randomk"])
def test_every_value_is_sent_in_the_end_after_any_past(name, past):
    job, x = Job(lambda: make(name), 2, {"w": SHAPE}), normal(SHAPE)
    repeat(job, [PASTS[past]] * 2, 4)
    assert relative_error(np.mean(repeat(job, [x, x], 200), 0), x) < 0.15


@pytest.mark.parametrize("wire_dtype", ["float32", "bfloat16", "float16"])
def test_power_sgd_residuals_stay_small_where_ranks_differ_steadily(wire_dtype):
    job = Job(lambda: hc.PowerSGD(4, min_bytes=0, wire_dtype=wire_dtype), 2, {"w": SHAPE})
    mean, skew = low_rank(2, 0), low_rank(2, 1)

    def size_after(steps):
        assert relative_error(repeat(job, [mean + skew, mean - skew], steps)[-1], mean) < 0.05
        state = job.compressors[0].state_dict()["tensors"]["w"]
        return np.linalg.norm(state["arrays"]["residual"])

    # Float32 factors are levelled rarely, so their residuals take longer to settle.
    steps = 1536 if wire_dtype == "float32" else 192
    assert 1.3 * size_after(steps) + np.linalg.norm(mean) > size_after(steps)


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_a_rate_near_zero_does_not_swell_what_an_optimizer_with_momentum_is_given(name):
    job = Job(lambda: make(name, ef="corrected"))
    for compression in job.compressors:
        compression._runtime.check_optimizer(OptimizerTraits(momentum=0.9), warn=False)
    rates = [1] * 20 + [1e-2, 1e-4, 1e-6, 1]
    sizes = [abs(job.step(job.draw(s), rate=r)["matrix"]).max() for s, r in enumerate(rates)]
    assert max(sizes[20:]) < 2 * max(sizes[:20])
    assert "does not enlarge" in str(job.compressors[0].stats())
