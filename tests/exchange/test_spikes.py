"""A gradient that is far too large is sent once, and no residual replays it."""

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from examples.custom_codec import Ternary
from hvd_compress.kernels.torch import TorchKernels
from tests.support import MAIN, make, relative_error

from .job import Job, assert_same_means, mean_of

CODECS = [*MAIN[1:], "bf16", "onebit-plain", "powersgd-batched", "ternary"]


def fed(name):
    return hc.Compressor(Ternary(), min_bytes=0) if name == "ternary" else make(name, ef=True)


def scaled(gradients, gain, ranks=None):
    return [
        {name: g * (gain if ranks is None or rank in ranks else 1) for name, g in own.items()}
        for rank, own in enumerate(gradients)
    ]


def assert_no_echo(job):
    def norm(step, gain=1):
        return np.linalg.norm(job.step(scaled(job.draw(step), gain, [0]))["matrix"])

    usual = max(map(norm, range(10)))
    assert norm(10, 1e4) > 100 * usual
    assert not job.pending().any()
    assert max(map(norm, range(11, 25))) < 2 * usual
    assert all("In 1 of the steps" in str(each.stats()) for each in job.compressors)


@pytest.mark.parametrize("hosts", [[0, 0], [0] * 5, [0, 0, 1, 1], [0, 0, 1, 1, 2, 2]], ids=str)
@pytest.mark.parametrize("name", CODECS)
def test_a_spike_on_one_rank_is_not_replayed(name, hosts):
    assert_no_echo(Job(lambda: fed(name), len(hosts), world=World(len(hosts), hosts=hosts)))


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_nor_is_it_on_a_device(name):
    assert_no_echo(Job(lambda: fed(name), kernels=TorchKernels(torch.device("cpu"))))


@pytest.mark.parametrize("name", ["onebit", "topk", "randomk", "powersgd"])
def test_gradients_near_an_earlier_peak_lose_nothing(name):
    job, sent, wanted = Job(lambda: fed(name)), 0, 0
    for step, gain in enumerate([0, 0, 1000, 1, 0, 1, 1, 1, 1000, 0.01, 1, 10_000, 1]):
        gradients = scaled(job.draw(step), gain)
        sent, wanted = sent + job.step(gradients)["matrix"], wanted + mean_of(gradients)
    assert relative_error(sent + job.pending(), wanted) < 1e-5


def test_the_usual_peak_is_learnt_during_warm_up():
    job = Job(lambda: make("onebit", warmup_steps=3))
    job.train(range(3))
    job.step(scaled(job.draw(3), 1e4))
    assert not job.pending().any()


@pytest.mark.parametrize("config", [{"drop_spikes": "off"}, {"version": 1}])
def test_a_spike_is_kept_on_request_and_under_a_config_that_was_stored_before(config):
    job = Job(lambda: make("topk", **config))
    sent = job.train([0])["matrix"] + job.step(scaled(job.draw(1), 1e4))["matrix"]
    wanted = mean_of(job.draw(0)) + 1e4 * mean_of(job.draw(1))
    assert relative_error(sent + job.pending(), wanted) < 1e-5


def test_a_lasting_rise_soon_counts_as_usual():
    job = Job(lambda: fed("onebit"))
    job.train(range(3))
    kept = []
    for step in range(12):
        job.step(scaled(job.draw(step), 3000))
        kept.append(bool(job.pending().any()))
    assert kept == [False] * 6 + [True] * 6


def test_a_jump_of_the_loss_scale_is_no_spike():
    job = Job(lambda: fed("onebit"))
    job.train(range(3))
    job.step(scaled(job.draw(3), 2**16), scale=2**16)
    assert job.pending().any()


def test_a_spike_right_after_resuming_is_met_as_without_the_break(tmp_path):
    first, second = (Job(lambda: fed("onebit"), 3) for _ in range(2))
    first.train(range(3))
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    for job in (first, second):
        job.step(scaled(job.draw(3), 1e4))
    assert_same_means(second.train([4]), first.train([4]))
