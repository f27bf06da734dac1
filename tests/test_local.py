"""The parts of local steps that need no second rank."""

import numpy as np
import pytest
import torch

import hvd_compress as hc
from hvd_compress.compressors import named
from hvd_compress.torch import average
from hvd_compress.torch.local import hosts
from hvd_compress.torch.local.jumps import Jumps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_steps": -1}, "at least 0"),
        ({"local_steps": 2.5}, "whole number"),
        ({"local_steps": True}, "must be a number"),
        ({"outer_momentum": 0.9}, "go with local_steps"),
        ({"local_steps": 3, "outer_lr": 0}, "above 0"),
        ({"local_steps": 3, "outer_momentum": 1}, "below 1"),
        ({"local_steps": 3, "momentum": 0.9}, "set outer_momentum"),
        ({"local_steps": 3, "weight_decay": 0.1}, "Give it to the optimizer"),
        ({"local_steps": 3, "ef": "corrected"}, "Use ef=True"),
        ({"local_steps": 3, "scaling": False}, "scaling=False is for gradients"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hc.OneBit(**options)


def test_the_options_are_read_as_typed_and_stored():
    compression = named("OneBit, Local-Steps = 30, outer_lr=.7, outer momentum=0.5")
    wanted = repr(hc.OneBit(local_steps=30, outer_lr=0.7, outer_momentum=0.5))
    assert repr(compression) == repr(hc.from_config(compression.get_config())) == wanted
    assert "local_steps=30, outer_lr=0.7, outer_momentum=0.5" in wanted


def test_average_refuses_local_steps():
    with pytest.raises(ValueError, match=r"local_steps is for PyTorch's models.*less often"):
        average(hc.OneBit(local_steps=3), {"x": torch.ones(3)})


@pytest.mark.parametrize("seed", range(20))
def test_a_jump_is_found_at_its_step_and_a_rising_rate_is_none(seed):
    rng, jumps, weights = np.random.default_rng(seed), Jumps(), {4: torch.zeros(0)}
    weights[1] = torch.zeros(30, 10).T
    length, step = int(rng.integers(2, 40)), 0
    jumps.note(weights, None)
    for jump in (None, int(rng.integers(length)), None, length - 1, None):
        assert not jumps.have_moved()
        for move in range(length):
            step += 1
            for index, weight in weights.items():
                size = 10 * step if (index, move) == (1, jump) else step
                weight += size * torch.from_numpy(rng.choice([-1.0, 1.0], weight.shape))
            weights.setdefault(0, torch.zeros(3))  # It is thawed in the first step.
            jumps.note(weights, move)
        assert jumps.have_moved() and jumps.find() == ({} if jump is None else {1: [jump]})
        jumps.begin_round(weights)
    weights[1] += 1e9
    jumps.note(weights, None)
    assert not jumps.find()


@pytest.mark.parametrize("spike", [300.0, float("inf"), float("nan")])
@pytest.mark.parametrize("meets", [False, True])
def test_no_spike_or_other_load_hides_a_load(spike, meets):
    jumps, weights = Jumps(), {0: torch.zeros(50)}
    jumps.note(weights, None)
    for update in (1, 1, 1, spike):
        weights[0] += update
        jumps.note(weights, None)
    if meets:
        jumps.begin_round(weights)
    for step, value in enumerate((0, 50)):
        weights[0].fill_(value)
        jumps.note(weights, step)
        for _ in range(3):
            weights[0] += 1
            jumps.note(weights, None)
    assert jumps.find() == {0: [0, 1]}


@pytest.mark.parametrize("seed", range(10))
def test_a_sum_in_buckets_keeps_each_tensors_dtype_and_layout(seed, monkeypatch):
    monkeypatch.setattr(hosts, "_BUCKET_VALUES", 50)
    rng, dtypes = np.random.default_rng(seed), (torch.float16, torch.float32, torch.float64)
    tensors = [
        torch.from_numpy(rng.uniform(3e4, 6e4, rng.integers(0, 12, 2))).to(dtypes[n % 3]).T
        for n in range(7)
    ]
    before = [tensor.clone() for tensor in tensors]
    hosts.Summer(0, 4, torch.device("cpu"), lambda piece: piece.mul_(4)).add_up(tensors, 1 / 4)
    assert all(map(torch.equal, tensors, before))
