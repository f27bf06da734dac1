"""Two levels on every route, on hosts that are made of namespaces."""

import os
import socket
import time

import numpy as np
import pytest

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.cli.hosts import link_bytes
from tests.exchange.job import Job, assert_same_means, mean_of
from tests.support import MAIN, assert_same_bits, make, relative_error

from .cases_common import HOROVOD, SHAPES, TRANSPORTS, draw, pending, train
from .world import RANK, ROUTES, SIZE, assert_equal_on_all_ranks, hvd

pytestmark = pytest.mark.ranks(3, 4)
HOSTS = [int(name.removeprefix("host")) for name in hvd.allgather_object(socket.gethostname())]


def test_a_lossless_codec_gives_the_mean_of_all_ranks(route):
    compression = make("none", bucket_bytes=4000)
    got = train(route(compression, SHAPES), range(2))
    for name in SHAPES:
        np.testing.assert_allclose(got[name], mean_of(draw(1), name), atol=1e-6)
    assert "two levels, on 2 hosts" in str(compression.stats())


@pytest.mark.routes(*TRANSPORTS, "device")
@pytest.mark.parametrize("name", MAIN)
def test_every_framework_gives_the_bits_and_bytes_of_the_bare_core(route, name):
    options = {"bucket_bytes": 9000, "momentum": 0.5, "warmup_steps": 1}
    options.update({"exchange": "sharded"} if name in ("quantize-4", "topk") else {})
    job = route(compression := make(name, **options), SHAPES)
    backwards = dict(reversed(SHAPES.items()))
    world = World(SIZE, hosts=HOSTS, names_peers=route is ROUTES.get("ddp"))
    bare = Job(lambda: make(name, **options), SIZE, backwards, world=world)
    for step in range(3):
        got, wanted = job.step(draw(step)[RANK]), bare.step(draw(step))
        if name == "powersgd":  # Each back end has its own BLAS.
            assert relative_error(got["matrix"], wanted["matrix"]) < 1e-4
        else:
            assert_same_means(got, wanted)
    assert_equal_on_all_ranks(got.values())
    ours, theirs = compression.stats(), bare.compressors[RANK].stats()
    assert (ours.wire_bytes, ours.local_bytes) == (theirs.wire_bytes, theirs.local_bytes)


@pytest.mark.routes(*TRANSPORTS)
def test_the_link_carries_what_stats_counts(route):
    def sent():
        hvd.allgather_object(None)
        return link_bytes()

    compression, gradients = hc.Quantize(bits=8), {"w": np.ones((1024, 2048), np.float32)}
    job = route(compression, {"w": (1024, 2048)})
    job.step(gradients)
    before = sent()
    job.step(gradients)
    counted = sent() - before
    share = HOSTS.count(HOSTS[RANK]) * compression.stats().wire_bytes / 2
    # Horovod's idle chatter grows with the time taken. A flat exchange would send twice as much.
    assert share == pytest.approx(2**21, rel=0.02) and share < counted < 1.5 * share


@pytest.mark.routes(*TRANSPORTS)
def test_an_overflow_reaches_all_and_leaves_nothing(route):
    def after(dropped):
        job = route(make("onebit", momentum=0.5), SHAPES)
        train(job, [0])
        gradients = draw(dropped)
        gradients[-1]["matrix"][5, 5] = np.inf
        assert not np.isfinite(job.step(gradients[RANK])["matrix"]).all()
        return train(job, [1])["matrix"]

    got = after(50)
    assert np.isfinite(got).all()
    assert_same_bits(got, after(60))


@pytest.mark.routes("torch", "tape")
def test_a_sum_and_the_users_own_collectives_with_one_rank_late(route):
    job = route(make("quantize-8", bucket_bytes=2048), SHAPES, op=hvd.Sum)
    for step in range(3):
        time.sleep(0.05 * (step == RANK))
        assert relative_error(train(job, [step])["matrix"], SIZE * mean_of(draw(step))) < 0.02
        assert hvd.allgather_object(RANK) == list(range(SIZE))


class Flaky(hc.Codec):
    name, biased, failing = "flaky", False, False

    def packed_size(self, size, ctx):
        return 4 * size

    def pack(self, x, ctx):
        if Flaky.failing:
            raise RuntimeError("out of luck")
        return x.view(np.uint8)

    def unpack(self, packed, size, ctx):
        return packed.view(np.float32)


@pytest.mark.routes("torch", "tape")
def test_a_codec_that_fails_on_one_rank_raises_on_all_and_the_next_step_is_right(route):
    job = route(hc.Compressor(Flaky(), min_bytes=0, bucket_bytes=4000), SHAPES)
    train(job, [0])
    Flaky.failing = RANK == 0
    with pytest.raises(RuntimeError, match=r"out of luck|failed within this step"):
        train(job, [1])
    Flaky.failing = False
    np.testing.assert_allclose(train(job, [2])["matrix"], mean_of(draw(2)), atol=1e-6)


@pytest.mark.routes(*TRANSPORTS)
def test_a_checkpoint_resumes_bit_equal_and_keeps_the_pending_mean_when_flat(route, tmp_path):
    first, second, flat = (make("onebit", hierarchical=h) for h in (True, "auto", False))
    straight, resumed, other = (route(each, SHAPES) for each in (first, second, flat))
    train(straight, range(2))
    straight.set_weights()
    hc.save(first, tmp_path / "state")
    hc.load(second, tmp_path / "state")
    hc.load(flat, tmp_path / "state")
    sent = other.step({name: np.full(shape, 1e-36) for name, shape in SHAPES.items()})["matrix"]
    np.testing.assert_allclose(sent + pending(flat), pending(first), atol=1e-5)
    assert abs(sent).max() > 0.01
    assert_same_means(train(resumed, range(2, 4)), train(straight, range(2, 4)))


@pytest.mark.routes("torch")
def test_auto_settles_alike_on_all_ranks_and_loses_nothing(route):
    job = route(compression := hc.Auto(min_bytes=0), SHAPES)
    sent = sum(train(job, [0])["matrix"].astype(float) for _ in range(50))
    assert relative_error(sent + pending(compression), 50 * mean_of(draw(0))) < 1e-5
    (note,) = set(hvd.allgather_object(compression.stats().notes[0]))
    assert note.startswith("Auto chose")


@pytest.mark.routes(*HOROVOD)
@pytest.mark.skipif(os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS") != "1", reason="it adds a set")
def test_a_process_set_finds_the_hosts_of_its_own_ranks(route):
    members = hvd.add_process_set([1, 2, 3])
    if RANK:
        compression = make("quantize-8")
        got = train(route(compression, SHAPES, process_set=members), [0])
        assert relative_error(got["matrix"], mean_of(draw(0)[1:])) < 0.02
        assert "two levels, on 2 hosts of 1 to 2 ranks" in str(compression.stats())
    hvd.allgather_object(None)
