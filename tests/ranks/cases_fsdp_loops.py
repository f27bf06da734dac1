"""What loops may do with the means under FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hvd_compress.torch import attach
from tests.habits import Script
from tests.preemptions import Preemptions
from tests.support import make, relative_error, seeds

from . import torch_habits
from .fsdp_world import (
    RANK,
    SIZE,
    Network,
    assert_equal_on_all_ranks,
    everyones,
    job,
    loss,
    mesh,
    whole,
)


@pytest.mark.parametrize("seed", seeds("400:404"))
def test_an_untidy_loop_loses_and_replays_nothing(seed):
    replicas = SIZE if seed % 4 == 3 else 2
    habits = [*torch_habits.IN_LOOPS, "unused"]
    script = Script(seed, habits, RANK, SIZE, everyones, may_sum=True)
    model = fully_shard(torch_habits.Weights(), mesh=mesh(replicas))
    attach(script.compression, model)
    (loop := torch_habits.OwnLoop(script, model, model)).run()
    assert_equal_on_all_ranks(list(loop.weights().values()))


@pytest.mark.parametrize("seed", range(420, 422))
def test_state_is_that_of_the_weights_at_any_point_of_a_step(seed, tmp_path):
    def start(compression, weights):
        def distribute(module):
            optimizer = torch.optim.SGD(fully_shard(module, mesh=mesh()).parameters(), 0.125)
            attach(compression, module, optimizer)
            return module, optimizer

        return torch_habits.Preemptible(weights, distribute)

    Preemptions(seed, RANK, SIZE, start, tmp_path).run()


@pytest.mark.parametrize("name", ["onebit", "sketch"])
def test_clipping_sees_plain_fsdps_norm_on_all_shards(name):
    norms = []
    for compression in (None, make(name, ef=False)):
        model, _ = job(compression)
        loss(model, 0).backward()
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
    assert norms[1] == pytest.approx(norms[0], rel=0.2)
    assert_equal_on_all_ranks(norms)


def test_passes_that_are_held_back_are_summed_in_the_reduce_dtype():
    sums, policy = [], MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for compression in (None, make("none")):
        model, _ = job(compression, Network().bfloat16(), mp_policy=policy)
        for left in reversed(range(64)):
            model.set_requires_all_reduce(not left)
            loss(model, 0).backward()
        sums.append(whole(model.second.weight.grad))
    assert relative_error(*sums) < 0.004
