"""The two-level exchange, on ranks of this process that are told which host they are on."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from examples.custom_codec import Ternary
from hvd_compress.cli.hosts import Layout
from hvd_compress.exchange import StepContext
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.plan import parts
from tests import model
from tests.kernels.on_device import TRITON
from tests.support import CONFIGS, FIXTURES, MAIN, assert_same_bits, make, normal, relative_error

from .job import SHAPES, Job, assert_same_means, mean_of
from .test_step import EVERYONE, Halves, flat

#: Equal hosts, unequal ones, and both with their ranks numbered in turn.
LAYOUTS = ["2x2", "3x2", "3+1", "2+3+2", "0,1,0,1", "1,0,2,0,1,0,2"]


def on(layout, compressors, shapes=SHAPES, ordered=False, elastic=False, **how):
    hosts = Layout.parse(layout).hosts
    world = World(len(hosts), ordered, elastic, hosts)
    return Job(compressors, len(hosts), shapes, world=world, **how)


def zeros(job):
    return [{name: np.zeros(shape) for name, shape in job.shapes.items()}] * job.ranks


def layout_note(job):
    return next((note for note in job.compressors[0].stats().notes if "exchange" in note), "")


@pytest.mark.parametrize("seed", range(40))
def test_it_is_the_plain_model_on_the_hosts_means(seed):
    rng = np.random.default_rng(seed)
    shapes, config = model.draw_case(seed)
    if config["compressor"] in ("topk", "randomk"):  # The model cannot cut a tensor into parts.
        config.update(compressor="onebit", exchange="gather")
        del config["k"]
    # Random rounding draws by the coder's place, which for these layouts is its host's number.
    layout = ["2x2", "3x2", "2x4", "0,1,0,1"][seed % 4]
    hosts = np.array(Layout.parse(layout).hosts)
    job = on(layout, lambda: hc.from_config(config), shapes, ordered=seed % 3 == 0)
    plain, weights = model.Model(config, hosts.max() + 1), job.draw(99)[0]
    for step, rate in enumerate([1, 0.5, 0.5, 2, 1]):
        gradients = job.draw(step)
        if config["compressor"] == "bf16":  # Exact sums let both sides round the same numbers.
            gradients = [{n: np.round(8 * g) / 8 for n, g in own.items()} for own in gradients]
        orders = [rng.permutation(len(shapes)) for _ in hosts]
        got = job.step(gradients, weights, rate=rate, orders=orders)
        members = [[g for g, h in zip(gradients, hosts) if h == host] for host in set(hosts)]
        means = [{name: mean_of(own, name) for name in shapes} for own in members]
        for name, wanted in plain.step(means, weights, rate).items():
            np.testing.assert_allclose(got[name], wanted, atol=2e-4, err_msg=f"{name} {config}")


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_counts_alike_whatever_its_host(layout, summed):
    job = on(layout, lambda: make("none", bucket_bytes=8000), summed=summed)
    got = job.step(gradients := job.draw(0))
    assert "two levels" in layout_note(job)
    for name in SHAPES:
        wanted = mean_of(gradients, name) * (job.ranks if summed else 1)
        np.testing.assert_allclose(got[name], wanted, atol=1e-5)


@pytest.mark.parametrize("layout", ["2x2", "1,0,2,0,1,0,2"])
@pytest.mark.parametrize("name", [*CONFIGS, "ternary"])
def test_what_was_sent_plus_what_is_pending_is_the_input(name, layout):
    options = {"ef": True, "bucket_bytes": 8000, "min_bytes": 0}
    custom = name == "ternary"
    options["hierarchical"] = True if custom else "auto"
    job = on(
        layout, lambda: hc.Compressor(Ternary(), **options) if custom else make(name, **options)
    )
    gradients = job.draw(0)
    sent = sum(job.step(gradients)["matrix"].astype(float) for _ in range(12))
    # An allreduce in 16 bits rounds the mean once more, and nothing feeds that back.
    narrow = name == "auto" or job.compressors[0].codec.wire_dtype != "float32"
    limit = 3e-3 if narrow and layout != "2x2" else 1e-5
    assert relative_error(sent + job.pending(), 12 * mean_of(gradients)) < limit


@pytest.mark.parametrize("layout", ["2x2", "2+3+2"])
@pytest.mark.parametrize("batched", [False, True])
def test_power_sgd_is_linear_so_it_gives_the_flat_means(batched, layout):
    shapes = {"a": (60, 90), "b": (70, 70), "c": (90, 40)}
    ours, theirs = (
        on(layout, lambda h=h: hc.PowerSGD(2, True, batched, min_bytes=0, hierarchical=h), shapes)
        for h in (True, False)
    )
    got, wanted = ours.train(range(4)), theirs.train(range(4))
    assert max(relative_error(got[name], wanted[name]) for name in shapes) < 1e-3


@pytest.mark.parametrize("name", MAIN)
def test_feedback_brings_the_mean_of_the_steps_near_the_input(name):
    job = on("2+1", lambda: make(name, ef=True))
    gradients = job.draw(0)
    sent = sum(job.step(gradients)["matrix"] for _ in range(100))
    assert relative_error(sent / 100, mean_of(gradients)) < 0.2


@pytest.mark.parametrize("name", [name for name in MAIN if name != "powersgd"])
def test_the_device_back_end_gives_the_same_bits(name):
    ours, theirs = (
        on("2+3+2", lambda: make(name, momentum=0.5), kernels=kernels)
        for kernels in (None, TorchKernels(torch.device("cpu")))
    )
    assert_same_means(theirs.train(range(3)), ours.train(range(3)))


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("name", [*MAIN[1:], "bf16", "ternary"])
def test_an_overflow_on_a_rank_that_codes_nothing_reaches_all_and_leaves_nothing(name, value):
    def compressor():
        options = {"momentum": 0.5, "min_bytes": 0, "hierarchical": True}
        return hc.Compressor(Ternary(), **options) if name == "ternary" else make(name, **options)

    def after(dropped):
        job = on("3+2", compressor)
        job.train([0])
        gradients = job.draw(dropped)
        gradients[2]["matrix"][50, 5] = value
        assert not np.isfinite(job.step(gradients)["matrix"]).all() and not job.finite
        return job.train([1])

    got = after(50)
    assert np.isfinite(got["matrix"]).all()
    assert_same_means(got, after(60))


def test_state_follows_the_loss_scale_and_rests_at_a_rate_of_zero():
    fixed, moving = (on("3x2", lambda: make("onebit", ef="corrected")) for _ in range(2))
    for step, (scale, rate) in enumerate([(1024, 1), (512, 1), (512, 0), (4096, 0.5)]):
        before = step and moving.pending()
        scaled = [{n: g * scale for n, g in own.items()} for own in moving.draw(step)]
        got = moving.step(scaled, scale=scale, rate=rate)["matrix"] / scale
        assert_same_bits(got, fixed.step(fixed.draw(step), rate=rate)["matrix"])
        assert np.array_equal(moving.pending(), before) == (rate == 0)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_codec_that_fails_on_one_host_raises_on_all_and_the_next_step_trains(stage, ordered):
    options = {"min_bytes": 0, "exchange": "sharded", "bucket_bytes": 8000, "hierarchical": True}
    job = on("3+2", lambda: hc.Compressor(Halves([1, 1, stage]), **options), ordered=ordered)
    job.train([0])

    def fail(rank):
        step = job.cluster.exchanges[rank].start(StepContext())
        step.add(EVERYONE, flat(job, 50, rank))
        with pytest.raises((MemoryError, RuntimeError), match=r"no room|rank 3 failed"):
            step.wait()

    job.cluster.world.each(fail)
    for compression in job.compressors:
        compression.codec.fault.clear()
    wanted = on("3+2", lambda: hc.Compressor(Halves(), **options)).train([0, 1])
    assert_same_means(job.train([1]), wanted)


@pytest.mark.parametrize("hierarchical", [True, False])
@pytest.mark.parametrize("layout", ["2x2", "2x4", "3x2", "3+2"])
@pytest.mark.parametrize("name", MAIN)
def test_stats_count_what_left_the_host_apart_from_what_stayed(name, layout, hierarchical):
    name = "bf16" if (name, layout) == ("fp16", "3+2") else name
    job = on(layout, lambda: make(name, hierarchical=hierarchical), {"w": (512, 512), "b": (9,)})
    world = job.cluster.world
    host = [rank for rank in range(job.ranks) if world.hosts[rank] == 0]

    def carried():
        groups = [world.groups[rank] for rank in host]
        return np.sum([[group.bytes_sent, group.bytes_to_other_hosts] for group in groups], 0)

    before = carried()
    job.train([0])
    (sent, left), stats = carried() - before, [job.compressors[rank].stats() for rank in host]
    assert sum(own.wire_bytes for own in stats) == pytest.approx(left, rel=0.01)
    assert sum(own.local_bytes for own in stats) == pytest.approx(sent - left, rel=0.01)
    ring = 2 * (job.ranks - 1) / job.ranks * 4 * (512 * 512 + 9)
    assert stats[0].ratio == pytest.approx(ring / left, rel=0.01)


@pytest.mark.parametrize(("layout", "ratio"), [("2x2", 45), ("2x8", 55), ("4x4", 37)])
def test_the_ratio_holds_as_hosts_grow_and_each_rank_keeps_its_part(layout, ratio):
    job = on(layout, lambda: hc.OneBit(ef=True), {"w": (1024, 1024)})
    job.train([0])
    sizes = Layout.parse(layout).sizes
    second = 1 / len(sizes) if len(sizes) > 2 else 0
    for compression in job.compressors:
        assert compression.stats().ratio > ratio
        lengths = compression.state_dict()["tensors"]["w"]["lengths"]
        assert sum(lengths.values()) == 1024 * 1024 / sizes[0] * (1 + second) + 1024  # The scales.


@pytest.mark.parametrize(
    ("layout", "wanted", "note"),
    [
        ("1x4", "auto", ""),
        ("1x4", True, "The exchange is flat: all ranks are on one host."),
        ("1x4", 4, "The exchange is flat: hierarchical=4 puts all ranks in one group."),
        ("4x1", "auto", "flat, on 4 hosts of 1 rank: each rank has a host of its own."),
        ("2x2", False, "flat, on 2 hosts of 2 ranks: hierarchical=False."),
    ],
)
def test_where_it_stays_flat_it_says_why_and_gives_the_flat_bits(layout, wanted, note):
    job = on(layout, lambda: make("onebit", hierarchical=wanted))
    assert_same_means(job.train(range(2)), Job(lambda: make("onebit"), 4).train(range(2)))
    assert layout_note(job).endswith(note) and bool(layout_note(job)) == bool(note)


@pytest.mark.parametrize(
    ("layout", "size", "like"), [("1x4", 2, "2x2"), ("4x1", 2, "2x2"), ("3+2", 2, "2+1+2")]
)
def test_a_number_gives_the_ranks_in_a_fast_group(layout, size, like):
    job = on(layout, lambda: make("onebit", hierarchical=size))
    assert_same_means(job.train(range(2)), on(like, lambda: make("onebit")).train(range(2)))


def test_true_is_refused_where_it_cannot_be_met_unless_the_job_is_elastic():
    with pytest.raises(ValueError, match=r"host of its own\. Use hierarchical='auto'"):
        on("3x1", lambda: make("onebit", hierarchical=True))
    job = on("3x1", lambda: make("onebit", hierarchical=True), elastic=True)
    assert "is flat" in layout_note(job)


@pytest.mark.parametrize(
    ("compressor", "values", "mean"),
    [
        (lambda: make("onebit-unscaled", ef=False), [1, 1, 1, -1, -1], 1),
        (lambda: make("fp16"), [40000] * 5, 40000),
        (lambda: make("fp16"), [2**-24] * 5, 2**-24),
        (lambda: make("topk-half", k=10**6), [65504] * 5, 65504),
        (lambda: hc.Compressor(Halves(), min_bytes=0), [65504] * 5, 65504),
    ],
)
def test_a_codec_of_fixed_range_stays_flat_on_unequal_hosts(compressor, values, mean):
    job = on("3+1+1", compressor, {"w": (600,)})
    got = job.step([{"w": np.full(600, value, np.float32)} for value in values])
    assert (got["w"] == mean).all() and "fixed range" in layout_note(job)
    assert "two levels" in layout_note(on("2x2", compressor))


@pytest.mark.parametrize(
    ("layout", "name", "flat"),
    [
        *(("2+1", "onebit", False), ("3+1", "onebit", True)),
        *(("2x2", "powersgd-batched", False), ("2x4", "powersgd-batched", True)),
    ],
)
def test_auto_stays_flat_where_one_rank_would_need_much_memory(layout, name, flat, monkeypatch):
    monkeypatch.setattr(parts, "_HARMLESS_BYTES", 0)
    assert ("would need room" in layout_note(on(layout, lambda: make(name)))) == flat
    assert "two levels" in layout_note(on(layout, lambda: make(name, hierarchical=True)))


def test_stats_say_when_fast_groups_are_not_the_hosts():
    def stats(layout, wanted):
        job = on(layout, lambda: make("onebit", hierarchical=wanted))
        job.train([0])
        return job.compressors[0].stats()

    assert "uncompressed gradients cross" in str(stats("4x2", 3))
    assert "each group as a host" in str(stats("2x4", 2))
    assert "each group as a host" not in str(stats("2x4", 4))
    assert stats("2x4", 8).wire_bytes == stats("2x4", False).wire_bytes


def test_a_matrix_that_is_too_large_for_a_message_keeps_the_exchange_flat(monkeypatch):
    monkeypatch.setattr(parts, "_MOST_MESSAGE_BYTES", 40_000)
    job = on("2x2", lambda: make("powersgd"))
    assert_same_means(job.train([0]), Job(lambda: make("powersgd"), 4).train([0]))
    assert "takes 'matrix' whole" in layout_note(job)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("True", True), (" auto", "auto"), ("4", 4), (np.int64(8), 8), (2.0, 2)),
        *(("off", False), ("None", False), ("0", False), (0, False)),
    ],
)
def test_the_option_is_read_as_people_type_it(typed, meant):
    config = {"compressor": "onebit", "hierarchical": typed}
    for compression in (hc.OneBit(hierarchical=typed), hc.from_config(config)):
        copies = hc.from_config(compression.get_config()), pickle.loads(pickle.dumps(compression))
        for each in (compression, *copies):
            got = each.get_config()["hierarchical"]
            assert (type(got), got) == (type(meant), meant)


@pytest.mark.parametrize("typed", [1, -2, 2.5, "2x4", "²", [2], float("inf")])
def test_a_wrong_option_is_shown_the_right_ones(typed):
    with pytest.raises(ValueError, match="'auto', True, False or the ranks in a fast group"):
        hc.OneBit(hierarchical=typed)


def test_a_stored_config_without_the_key_stays_flat():
    config = hc.OneBit().get_config()
    assert config.pop("hierarchical") == "auto"
    assert hc.from_config(config).get_config()["hierarchical"] is False


@pytest.mark.parametrize("layout", ["2x2", "1,0,2,0,1,0,2"])
@pytest.mark.parametrize("name", MAIN)
def test_resume_on_the_same_layout_is_bit_exact(name, layout, tmp_path):
    first, loaded, handed = (on(layout, lambda: make(name, momentum=0.5)) for _ in range(3))
    first.train(range(3))
    first.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    for source, target in zip(first.compressors, handed.compressors):
        target.load_state_dict(source.state_dict())
    wanted = first.train(range(3, 6))
    assert_same_means(loaded.train(range(3, 6)), wanted)
    assert_same_means(handed.train(range(3, 6)), wanted)


@pytest.mark.parametrize("elastic", [False, True], ids=["checkpoint", "elastic"])
@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_the_pending_mean_goes_from_layout_to_layout(name, elastic, tmp_path):
    layouts = ["2x2", "0,1,0,1", "3+1", "1x4", "2x2", "3+2", "3x2", "2x3", "1x6", "2+3+2", "7x1"]
    job = on("1x3", lambda: make(name))
    for step, layout in enumerate(layouts + ["2x2", "1x1"] * (not elastic)):
        job.train([step])
        wanted, ranks = job.pending(), len(Layout.parse(layout).hosts)
        if elastic:
            newcomers = [make(name) for _ in range(ranks - job.ranks)]
            job = on(layout, job.compressors + newcomers, elastic=True)
        else:
            job.save(tmp_path / "state")
            job = on(layout, lambda: make(name))
            job.load(tmp_path / "state")
        sent = job.step(zeros(job))["matrix"]
        assert abs(wanted).max() > 0.3
        np.testing.assert_allclose(sent + job.pending(), wanted, atol=2e-5, err_msg=layout)
        if "two levels" in layout_note(job):  # The whole residual was needed for one step only.
            assert "residual" not in job.compressors[0].state_dict()["tensors"]["matrix"]["lengths"]


@pytest.mark.parametrize("name", ["onebit", "powersgd"])
def test_a_checkpoint_of_format_1_keeps_its_pending_mean_under_two_levels(name):
    path, shapes = FIXTURES / f"{name}-1.hvdc", {"weight": (30, 40), "bias": (5,)}
    config = json.loads(zipfile.ZipFile(path).read("manifest.json"))["config"]
    old = Job(lambda: hc.from_config(config), 2, shapes)
    new = on("2x2", lambda: hc.from_config({**config, "hierarchical": "auto"}), shapes)
    for job in (old, new):
        job.load(path)
    np.testing.assert_allclose(new.pending("weight"), old.pending("weight"), atol=1e-6)
    given = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
    sent = [job.step(zeros(job), given)["weight"] + job.pending("weight") for job in (old, new)]
    np.testing.assert_allclose(*sent, atol=1e-5)


def test_format_2_opens_whole():
    path, wanted = FIXTURES / "levels-2.hvdc", np.load(FIXTURES / "levels-2.npz")
    manifest = json.loads(zipfile.ZipFile(path).read("manifest.json"))
    shapes = {"weight": (30, 40), "bias": (5,)}
    same, other = (
        on(x, lambda: hc.from_config(manifest["config"]), shapes) for x in ("3+2", "1x2")
    )
    for job in (same, other):
        job.load(path)
        np.testing.assert_allclose(job.pending("weight"), wanted["pending"], atol=1e-6)
    given = {"weight": normal((30, 40)), "bias": np.ones(5)}
    assert manifest["version"] == 2
    assert_same_bits(same.step([given] * 5)["weight"], wanted["next"])


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_the_triton_kernels_give_the_same_means(name):
    options = {"momentum": 0.5, **({} if name == "powersgd" else {"exchange": "sharded"})}
    host, device = (
        on("2+1", lambda: make(name, **options), {"w": (30, 40)}, ordered=True, kernels=kernels)
        for kernels in (None, TRITON)
    )
    got, wanted = device.train(range(2))["w"], host.train(range(2))["w"]
    assert relative_error(got, wanted) <= (1e-4 if name == "powersgd" else 0)
