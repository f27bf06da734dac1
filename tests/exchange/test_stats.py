"""The verdict, and the figures for loggers."""

import json

import pytest

import hvd_compress as hc
from hvd_compress.transport import link
from hvd_compress.transport.group import Group
from tests.support import make

from .job import Job


def trained(steps, **options):
    job = Job(lambda: make("onebit", **options), 2, {"w": (500, 500)})
    job.train(range(steps))
    return job, job.compressors[0]


@pytest.mark.parametrize(
    ("bytes_a_second", "coding", "waiting", "saved", "words"),
    [
        (1e7, 0.002, 0.004, 0.0947, "link of 0.08 Gbit/s, compression saves up to 95 ms a step"),
        (1e7, 0.002, 0.004, 0.0947, "Nothing needs changing"),
        (1e7, 0.002, 0.5, 0.0947, "also waits 497 ms"),
        (1e9, 0.005, 0.0, -0.00403, "loses at least 4.0 ms a step"),
        (1e9, 0.005, 0.0, -0.00403, "Use Auto()"),
    ],
)
def test_the_verdict_comes_first(bytes_a_second, coding, waiting, saved, words):
    _, compression = trained(2)
    ledger = compression._runtime.ledger
    ledger.ring_speed = bytes_a_second
    ledger.codec_seconds, ledger.wait_seconds = 2 * coding, 2 * waiting
    stats = compression.stats()
    assert words in str(stats).splitlines()[0]
    assert stats.saved_seconds == pytest.approx(2 * saved, rel=0.01)


@pytest.mark.parametrize(
    ("made", "words"),
    [(hc.Auto, "do without"), (lambda: hc.OneBit(warmup_steps=5), "warmup_steps")],
)
def test_the_advice_fits_steps_that_are_dense_on_purpose(made, words):
    job = Job(made)
    job.train([0])
    job.compressors[0]._runtime.ledger.ring_speed = 1e9
    assert words in job.compressors[0].stats().verdict


def test_readings_count_from_one_another():
    job, compression = trained(2, warmup_steps=2)
    warm = compression.stats(since=None)
    job.train([2, 3, 4])
    coded = compression.stats(since=warm)
    job.train([5])
    last, whole = compression.stats(since=coded), compression.stats()
    assert [stats.steps for stats in (warm, coded, last, whole)] == [2, 3, 1, 6]
    assert warm.ratio < 1.01 and last.ratio > 29 and last.tensors["w"].ratio > 29
    assert warm.wire_bytes + coded.wire_bytes + last.wire_bytes == whole.wire_bytes
    with pytest.raises(ValueError, match="this same compressor"):
        compression.stats(since=hc.OneBit().stats())
    with pytest.raises(TypeError, match="what an earlier stats"):
        compression.stats(True)


def test_as_dict_is_flat_numbers():
    stats = trained(1)[1].stats()
    figures = json.loads(json.dumps(stats.as_dict()))
    assert {type(value) for value in figures.values()} == {int, float}
    assert (figures["ratio"], figures["wire_bytes"]) == (stats.ratio, stats.wire_bytes)


@pytest.mark.parametrize("speed", [1e6, 1e8, 1e10])
def test_all_ranks_learn_the_links_speed_before_the_first_step(speed, monkeypatch):
    sizes = []

    def slowest(collective, kernels):
        sizes.append(len(collective.group.run(collective)))
        return sizes[-1] / speed

    monkeypatch.setattr(link, "_slowest", slowest)
    monkeypatch.setattr(Group, "has_link", True)
    job, _ = trained(2)
    assert [c.stats().link_gbit for c in job.compressors] == pytest.approx([8 * speed / 1e9] * 2)
    assert max(sizes) == (1 << 18 if speed == 1e6 else 1 << 20)
