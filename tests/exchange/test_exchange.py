"""Buckets and exchanges: the right mean, equal on all ranks, in the stated bytes."""

import json
import re
import sys
import tracemalloc

import numpy as np
import pytest

import hvd_compress as hc
from benchmarks.inprocess import World
from examples.custom_codec import Ternary
from hvd_compress.plan.layout import Piece, deal, fill
from tests import model
from tests.support import CONFIGS, FIXTURES, MAIN, make, normal, relative_error

from .job import Job, assert_same_means, mean_of


# With seed 32 a value lies so near half-way between two codes that the order of a sum decides.
@pytest.mark.parametrize("seed", [seed for seed in range(80) if seed != 32])
def test_random_cases_match_the_plain_model(seed):
    rng = np.random.default_rng(seed)
    (shapes, config), ranks = model.draw_case(seed), int(rng.choice([2, 3, 5]))
    world = World(ranks, ordered=seed % 2 == 1)
    job = Job(lambda: hc.from_config(config), ranks, shapes, world=world)
    plain, weights = model.Model(config, ranks), job.draw(99)[0]
    for step, rate in enumerate([1, 0.5, 0.5, 2, 1]):
        gradients = model.filled(model.draw_gradients(shapes, ranks, seed, step), shapes)
        orders = [rng.permutation(len(shapes)) for _ in range(ranks)]
        got = job.step(gradients, weights, rate=rate, orders=orders)
        for name, wanted in plain.step(gradients, weights, rate).items():
            np.testing.assert_allclose(got[name], wanted, atol=2e-4, err_msg=f"{name} {config}")


@pytest.mark.parametrize("ranks", [2, 3, 7])
@pytest.mark.parametrize("name", [*CONFIGS, "ternary"])
def test_what_was_sent_plus_what_is_pending_is_the_input(name, ranks):
    options = {"ef": True, "bucket_bytes": 8000, "min_bytes": 0}
    custom = name == "ternary"
    job = Job(
        lambda: hc.Compressor(Ternary(), **options) if custom else make(name, **options), ranks
    )
    gradients = job.draw(0)
    sent = sum(job.step(gradients)["matrix"].astype(float) for _ in range(12))
    # An allreduce in 16 bits rounds the mean once more, and nothing feeds that back.
    rounded = ranks > 2 and (name == "auto" or job.compressors[0].codec.wire_dtype != "float32")
    assert relative_error(sent + job.pending(), 12 * mean_of(gradients)) < (
        3e-3 if rounded else 1e-5
    )


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["onebit", "sketch", "sketch-400"])
def test_partial_blocks_are_not_shrunk_nor_is_their_noise_overrated(name, ranks):
    shapes = {f"w{size}": (size,) for size in (32, 64, 128, 384, 768)}
    job = Job(lambda: make(name, ef=False), ranks, shapes)
    drawn = [job.draw(step) for step in range(200)]
    sent = [job.step(gradients) for gradients in drawn]
    for key, factor in zip(shapes, job.cluster.exchanges[0].norm_inflation()):
        inflation = factor**2
        x, y = np.array([mean_of(each, key) for each in drawn]), np.array([s[key] for s in sent])
        assert (x * y).sum() / (x * x).sum() == pytest.approx(1, abs=0.12), key
        assert 0.9 < (y * y).sum() / (x * x).sum() / inflation < 4, key


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_the_sketch_matches_the_plain_model(ranks):
    config = {"compressor": "sketch", "ratio": 60, "min_bytes": 0, "bucket_bytes": 10_000}
    job = Job(lambda: hc.from_config(config), ranks, {"w": (64, 88)})
    plain = model.Model(config, ranks)
    for step in range(4):
        assert relative_error(job.step(job.draw(step))["w"], plain.step(job.draw(step))["w"]) < 1e-3


@pytest.mark.parametrize(
    "name", ["onebit", "onebit-plain", "sketch", "quantize-2", "dithering-fed", "topk"]
)
def test_feedback_keeps_the_residual_bounded(name):
    job = Job(lambda: make(name, exchange="sharded"))
    gradients = job.draw(0)
    sent = sum(job.step(gradients)["matrix"] for _ in range(300))
    assert relative_error(sent / 300, mean_of(gradients)) < 0.1


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", MAIN)
def test_stats_count_the_bytes_that_the_group_carried(name, ranks):
    job = Job(lambda: make(name, bucket_bytes=10_000), ranks)
    group = job.cluster.world.groups[0]
    before = group.bytes_sent
    job.train(range(3))
    stats = job.compressors[0].stats()
    assert (stats.steps, stats.wire_bytes) == (3, group.bytes_sent - before)
    assert stats.dense_bytes == pytest.approx(3 * 4 * 6701 * 2 * (ranks - 1) / ranks, abs=1)


@pytest.mark.parametrize(("name", "ratio"), [("onebit", 29.5), ("topk", 14)])
def test_bytes_a_rank_stay_flat_as_ranks_grow(name, ratio):
    for ranks in (2, 8, 16):
        job = Job(lambda: make(name), ranks, {"w": (512, 1024)})
        job.train([0])
        assert job.compressors[0].stats().ratio > ratio


@pytest.mark.parametrize("ranks", range(2, 17))
def test_one_bit_saves_25_times_on_any_number_of_ranks(ranks):
    shapes = {f"{kind}{n}": s for n in range(8) for kind, s in (("w", (128, 256)), ("b", (128,)))}
    job = Job(hc.OneBit, ranks, shapes)
    job.train([0])
    assert job.compressors[0].stats().ratio > 25


def test_a_stored_config_still_gathers_on_4_ranks_and_its_state_suits_the_default(tmp_path):
    config = json.loads((FIXTURES / "configs-1.json").read_text())["onebit"]
    old = Job(lambda: hc.from_config({**config, "min_bytes": 0}), 4)
    new = Job(lambda: make("onebit"), 4)
    old.train(range(2))
    old.save(tmp_path / "state")
    new.load(tmp_path / "state")
    sent = new.step(new.draw(2))["matrix"]
    assert relative_error(sent + new.pending(), old.pending() + mean_of(new.draw(2))) < 1e-5
    methods = [job.compressors[0].stats().tensors["matrix"].method for job in (old, new)]
    assert methods == ["onebit, gather", "onebit, sharded"]


@pytest.mark.parametrize("ef", [True, False])
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("name", ["onebit", "sketch"])
def test_the_stats_say_how_far_the_noise_shrinks_adams_steps(name, ranks, ef):
    job = Job(lambda: make(name, ef=ef), ranks, {"w": (64, 128)})
    sent = [job.step(job.draw(step))["w"] for step in range(60)][30:]
    stated = re.search(r"up to (\S+) times smaller", str(job.compressors[0].stats()))
    assert float(stated[1]) == pytest.approx(np.std(sent) * ranks**0.5, rel=0.05)


def test_the_stats_say_how_each_tensor_went_and_with_what_error():
    shapes = {"big": (256, 256), "embed.weight": (256, 256), "bias": (256,)}
    job = Job(lambda: hc.OneBit(exclude="embed*", warmup_steps=1), 4, shapes)
    job.train([0])
    assert job.compressors[0].stats().tensors["big"].method == "exact: warm-up"
    job.train([1])
    stats = job.compressors[0].stats()
    methods = [tensor.method for tensor in stats.tensors.values()]
    assert methods == ["onebit, sharded", "exact: excluded", "exact: small"]
    assert stats.relative_error == pytest.approx((np.pi / 2 - 1) ** 0.5, abs=0.02)
    assert "embed.weight  exact: excluded" in str(stats) and "faster than" in str(stats)


@pytest.mark.parametrize("exchange", ["allreduce", "gather", "sharded"])
@pytest.mark.parametrize("value", [40000, 65504, 2.0**-24])
def test_half_precision_neither_overflows_nor_flushes(exchange, value):
    job = Job(lambda: hc.FP16(exchange=exchange), 5, {"w": (9,)})
    assert (job.step([{"w": np.full(9, value)}] * 5)["w"] == value).all()


def test_opposite_signs_and_disjoint_positions_give_the_mean_of_the_decoded():
    signs = Job(lambda: make("onebit-plain"), 2, {"w": (4,)})
    assert (signs.step([{"w": [1] * 4}, {"w": [-3] * 4}])["w"] == -1).all()
    top = Job(lambda: make("topk", k=1), 2, {"w": (4,)})
    assert list(top.step([{"w": [8, 1, 0, 0]}, {"w": [0, 0, 1, -4]}])["w"]) == [4, 0, 0, -2]


@pytest.mark.parametrize("name", ["onebit", "quantize-4", "dithering"])
def test_block_codecs_give_the_same_mean_for_any_bucket_size(name):
    small, large = (Job(lambda b=b: make(name, bucket_bytes=b)) for b in (1, 1 << 30))
    assert_same_means(small.train(range(3)), large.train(range(3)))


def test_layouts_cover_each_value_once_and_balance_shards():
    rng = np.random.default_rng(0)
    for _ in range(100):
        sizes = [int(2 ** rng.uniform(0, 33)) for _ in range(rng.integers(1, 9))]
        groups = fill([Piece(i, 0, n) for i, n in enumerate(sizes)], 1 << 27, split=True)
        assert all(sum(piece.size for piece in group) <= 1 << 27 for group in groups)
        ends = [0] * len(sizes)
        for group in groups:
            shards = deal(group, int(rng.integers(1, 20)))
            blocks = [sum(-(-piece.size // 512) for piece in shard) for shard in shards]
            assert max(blocks) - min(blocks) <= 1
            for tensor, offset, size in (piece for shard in shards for piece in shard):
                assert offset == ends[tensor] and offset % 512 == 0
                ends[tensor] += size
        assert ends == sizes


@pytest.mark.parametrize("ranks", [2, 8])
def test_residuals_take_one_gradient_and_a_shard(ranks):
    job = Job(lambda: make("onebit", exchange="sharded"), ranks, {"w": (512, 512)})
    job.train(range(2))
    for compression in job.compressors:
        lengths = compression.state_dict()["tensors"]["w"]["lengths"]
        assert sum(lengths.values()) == 512 * 512 * (1 + 1 / ranks) + 512  # The scales.


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_nothing_piles_up_from_step_to_step(name):
    job = Job(lambda: make(name, momentum=0.5))
    gradients, held = job.draw(0), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(200):
            job.step(gradients)
        sys._clear_type_cache()  # Python keeps up to 4,096 names of attributes there.
        mine = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*hvd_compress/*")]
        )
        held.append(len(mine.traces))
    tracemalloc.stop()
    assert held[1] < held[0] + 100


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (hc.OneBit(seed=1), "the option seed: 0 on rank 0, but 1 on rank 2"),
        (hc.OneBit(ef=False), "the option ef"),
        (hc.TopK(0.1), "the option compressor: onebit on rank 0, but topk"),
    ],
)
def test_ranks_that_differ_are_told_how(odd, message):
    with pytest.raises(ValueError, match=message):
        Job([hc.OneBit(), hc.OneBit(threads=3), odd])


def test_one_rank_alone_loses_nothing():
    job = Job(lambda: make("onebit"), 1)
    assert_same_means(job.step(job.draw(0)), job.draw(0)[0])
    assert "one rank" in str(job.compressors[0].stats())


def test_power_sgd_factors_only_where_that_halves_the_size():
    shapes = {str(shape): shape for shape in [(), (7,), (1, 1000), (3, 3), (512, 512)]}
    job = Job(lambda: hc.PowerSGD(4, min_bytes=0), 2, shapes)
    got = job.step(gradients := job.draw(0))
    for name in list(shapes)[:-1]:
        np.testing.assert_array_equal(got[name], mean_of(gradients, name))
    assert np.linalg.matrix_rank(got["(512, 512)"], 1e-3) == 4


@pytest.mark.parametrize("batched", [False, True])
def test_warm_start_lowers_the_error_and_survives_a_zero_gradient(batched):
    x = (normal((80, 20), 0) * 0.85 ** np.arange(20)) @ normal((20, 80), 1)
    errors = []
    for warm in (False, True):
        job = Job(
            lambda w=warm: hc.PowerSGD(4, w, batched, ef=False, min_bytes=0), 3, {"w": x.shape}
        )
        assert not job.step([{"w": 0 * x}] * 3)["w"].any()
        errors.append([relative_error(job.step([{"w": x}] * 3)["w"], x) for _ in range(20)][-1])
    values = np.linalg.svd(x)[1]
    best = np.linalg.norm(values[4:]) / np.linalg.norm(values)
    assert errors[1] == pytest.approx(best, rel=0.01) and errors[0] > 1.1 * best
