"""What holds on every route of every framework."""

import sys
import threading
import time

import numpy as np
import pytest

import hvd_compress as hc
from examples.custom_codec import Ternary
from tests import model
from tests.exchange.job import Job, assert_same_means, mean_of
from tests.support import MAIN, assert_same_bits, make, normal, relative_error

from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SHAPES = {"matrix": (60, 90), "vector": (1300,), "scalar": ()}
HOROVOD = ("torch", "tape", "graph-tape", "keras", "graph-keras")
#: One route for each transport, for what does not depend on the rest of a front end.
TRANSPORTS = ("torch", "ddp", "graph-keras")


def draw(step, shapes=SHAPES):
    """Every rank's gradients."""
    return [
        {name: np.asarray(normal(s, step, rank, i)) for i, (name, s) in enumerate(shapes.items())}
        for rank in range(SIZE)
    ]


def train(job, steps):
    return [job.step(draw(step)[RANK]) for step in steps][-1]


def pending(compression, name="matrix"):
    return sum(hvd.allgather_object(model.pending(compression.state_dict(), name)))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", range(100, 105))
def test_random_cases_match_the_plain_model(route, seed):
    seed += 10 * SIZE
    shapes, config = model.draw_case(seed)
    if "Tape" in route.__name__ and config["ef"] == "corrected":
        config["ef"] = True
    job, plain = route(hc.from_config(config), shapes), model.Model(config, SIZE)
    weights = draw(99, shapes)[0]
    for step, rate in enumerate([1, 0.5, 0.5, 2]):
        gradients = model.draw_gradients(shapes, SIZE, seed, step)
        order = np.random.default_rng([step, RANK]).permutation(list(shapes))
        got = job.step({name: gradients[RANK][name] for name in order}, weights, rate)
        for name, wanted in plain.step(model.filled(gradients, shapes), weights, rate).items():
            np.testing.assert_allclose(got[name], wanted, atol=2e-4, err_msg=f"{name} {config}")
    assert_equal_on_all_ranks(got.values())


@pytest.mark.ranks(2, 3)
def test_weights_that_have_had_no_gradient_get_none(route):
    job, heard = route(make("onebit"), SHAPES), False
    for step in range(4):
        gradients = draw(step)
        for rank, own in enumerate(gradients):
            own["matrix"] *= (normal((60, 90), 77) > 0) & (normal((60, 90), 88, step, rank) > 1)
        heard |= mean_of(gradients) != 0
        got = job.step(gradients[RANK])["matrix"]
        assert not got[~heard].any() and np.count_nonzero(got) > 0.7 * heard.sum()
    assert_equal_on_all_ranks([got])


@pytest.mark.ranks(2, 3)
@pytest.mark.routes("torch", "ddp", "tape", "graph-keras")
@pytest.mark.parametrize("name", MAIN)
def test_every_framework_gives_the_bits_and_bytes_of_the_bare_core(route, name):
    options = {"exchange": "sharded"} if SIZE == 3 and name in ("onebit", "topk") else {}
    compression = make(name, bucket_bytes=9000, **options)
    job = route(compression, SHAPES)
    backwards = dict(reversed(SHAPES.items()))
    bare = Job(lambda: make(name, bucket_bytes=9000, **options), SIZE, backwards)
    for step in range(3):
        assert_same_means(job.step(draw(step)[RANK]), bare.step(draw(step)))
    assert compression.stats().wire_bytes == bare.compressors[RANK].stats().wire_bytes


def test_opposite_signs_are_decoded_before_they_are_averaged(route):
    job = route(make("onebit-plain"), {"w": (16,)})
    assert (job.step({"w": np.full(16, [1, -3][RANK])})["w"] == -1).all()


@pytest.mark.routes(*TRANSPORTS, "device", "tape")
def test_one_uneven_gradient_for_100_steps_is_conserved(route):
    compression = make("onebit", exchange="sharded")
    job = route(compression, SHAPES)
    gradients = [{name: g**3 for name, g in own.items()} for own in draw(0)]
    sent = sum(job.step(gradients[RANK])["matrix"].astype(float) for _ in range(100))
    assert relative_error(sent + pending(compression), 100 * mean_of(gradients)) < 1e-5
    assert compression.stats().steps == 100
    assert not [thread for thread in threading.enumerate() if "hvd_compress" in thread.name]


@pytest.mark.routes(*TRANSPORTS, "device", "tape")
@pytest.mark.parametrize("name", MAIN)
def test_an_overflow_on_one_rank_reaches_all_and_the_next_step_trains(route, name):
    compression = make(name, momentum=0.5)
    job = route(compression, SHAPES)
    train(job, range(2))
    gradients = draw(2)
    gradients[1]["matrix"][5, 5] = np.inf
    assert not np.isfinite(job.step(gradients[RANK])["matrix"]).all()
    after = train(job, [3])
    assert all(np.isfinite(mean).all() for mean in after.values())
    assert compression.state_dict()["tensors"]["vector"]["step"] == 3
    assert_equal_on_all_ranks(after.values())


def test_state_follows_the_loss_scale(route):
    scale = 1
    fixed = route(make("onebit", momentum=0.9), SHAPES)
    moving = route(make("onebit", momentum=0.9, loss_scale=lambda: scale), SHAPES)
    for step, scale in enumerate([1024, 512, 512, 4096]):
        got = moving.step({name: g * scale for name, g in draw(step)[RANK].items()})
        assert_same_bits(got["matrix"] / scale, train(fixed, [step])["matrix"])


@pytest.mark.ranks(2, 3)
def test_half_precision_keeps_40000_and_the_smallest_value(route):
    values = np.float32([40000, 2.0**-24])
    assert_same_bits(route(hc.FP16(), {"w": (2,)}).step({"w": values})["w"], values)


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 1e-3), ("bfloat16", 8e-3), ("float64", 0)]
)
def test_other_dtypes_keep_their_dtype_and_get_the_plain_values(route, dtype, error):
    if (route.__name__, dtype, sys.version_info[:2]) == ("Ddp", "bfloat16", (3, 9)):
        pytest.skip("the legacy stack's DDP cannot broadcast bfloat16 weights")
    # A matrix would take its scales from the rounded means, which flips some later signs.
    plain, other = (route(make("onebit"), {"w": (5400,)}, kind) for kind in ("float32", dtype))
    for step in range(2):
        exact = {"w": np.round(8 * normal(5400, step, RANK))}
        assert relative_error(other.step(exact)["w"], plain.step(exact)["w"]) <= error


@pytest.mark.ranks(3)
@pytest.mark.routes(*TRANSPORTS, "device")
@pytest.mark.parametrize("name", [*MAIN, "onebit-plain"])
def test_ragged_sizes_and_zeros(route, name):
    shapes = {f"w{size}": (size,) for size in (0, 1, 7, 9, 65, 70_001)}
    job = route(make(name, **{"exchange": "sharded"} if "one" in name else {}), shapes)
    zeros = job.step({key: np.zeros(shape) for key, shape in shapes.items()})
    assert not any(mean.any() for mean in zeros.values())
    twos = job.step({key: np.full(shape, 2) for key, shape in shapes.items()})
    if name in ("fp16", "onebit-plain", "powersgd"):
        np.testing.assert_allclose(np.concatenate(list(twos.values())), 2, rtol=1e-6)
    assert_equal_on_all_ranks(twos.values())


@pytest.mark.parametrize("name", ["onebit", "powersgd"])
def test_each_rank_uses_another_head(route, name):
    options = {"exchange": "sharded"} if name == "onebit" else {}
    shapes = {"a": (60, 90), "b": (60, 90)}
    job = route(make(name, bucket_bytes=4000, **options), shapes)
    for step in range(3):
        ones = np.ones((60, 90))
        got = job.step(
            {key: ones if i == (RANK + step) % 2 else None for i, key in enumerate("ab")}
        )
        assert [got[key].mean() for key in "ab"] == pytest.approx([0.5, 0.5], abs=0.1)
        assert_equal_on_all_ranks(got.values())


@pytest.mark.routes(*HOROVOD)
def test_sum_predivide_and_groups_mean_what_they_do_in_horovod(route):
    plain = train(route(make("onebit"), SHAPES), range(2))["matrix"]
    for options, factor in (
        ({"op": hvd.Sum}, SIZE),
        ({"gradient_predivide_factor": 4.0}, 1),
        ({"groups": 2}, 1),
    ):
        got = train(route(make("onebit"), SHAPES, **options), range(2))
        assert_same_bits(got["matrix"], factor * plain)


@pytest.mark.routes(*HOROVOD)
def test_adasum_is_refused(route):
    with pytest.raises(ValueError, match=r"(?i)\bop\b"):
        train(route(make("onebit"), SHAPES, op=hvd.Adasum), [0])


@pytest.mark.ranks(4)
@pytest.mark.routes(*HOROVOD)
def test_two_process_sets_train_and_save_apart(route, pair, tmp_path):
    compression = make("quantize-8", exchange="sharded")
    got = train(route(compression, SHAPES, process_set=pair), [0])
    assert relative_error(got["matrix"], mean_of(draw(0)[RANK % 2 :: 2])) < 0.02
    hc.save(compression, tmp_path / "state")
    assert (tmp_path / "state").exists() == (RANK < 2)
    hc.load(compression, tmp_path / "state")


@pytest.mark.ranks(2, 3)
@pytest.mark.routes(*TRANSPORTS, "device", "tape")
@pytest.mark.parametrize("early", [False, True], ids=["load after wrapping", "load before"])
@pytest.mark.parametrize("name", ["onebit", "powersgd"])
def test_resume_is_bit_exact_without_a_shared_file_system(route, name, early, tmp_path):
    path, (first, second) = tmp_path / "state", (make(name, momentum=0.5) for _ in range(2))
    straight = route(first, SHAPES)
    train(straight, range(5))
    straight.set_weights()
    hc.save(first, path)
    assert path.exists() == (RANK == 0)
    if early:
        hc.load(second, path)
    resumed = route(second, SHAPES)
    if not early:
        hc.load(second, path)
    assert_same_means(train(resumed, range(5, 10)), train(straight, range(5, 10)))


@pytest.mark.ranks(3)
@pytest.mark.routes(*TRANSPORTS)
def test_resume_on_another_number_of_ranks_keeps_the_pending_mean(route, tmp_path):
    before = Job(lambda: make("onebit"), 5, SHAPES)
    before.train(range(3))
    before.save(tmp_path / "state")
    compression = make("onebit")
    job = route(compression, SHAPES)
    hc.load(compression, tmp_path / "state")
    sent = job.step({name: np.zeros(shape) for name, shape in SHAPES.items()})["matrix"]
    np.testing.assert_allclose(sent + pending(compression), before.pending(), atol=1e-5)


@pytest.mark.routes(*TRANSPORTS)
def test_a_wrong_argument_on_one_rank_raises_on_all(route, tmp_path):
    train(route(compression := make("onebit"), SHAPES), [0])
    if route.__name__ != "Ddp":  # Beside Horovod, what is no compressor is taken to mean its ranks.
        with pytest.raises(TypeError, match=r"rank 1\): compression must be a compressor"):
            hc.save(None if RANK else compression, tmp_path / "state")
    with pytest.raises(TypeError, match=r"rank 0\): path must be"):
        hc.save(compression, tmp_path / "state" if RANK else None)


@pytest.mark.routes("tape", "keras")
def test_a_save_on_one_rank_raises_on_all_and_loses_nothing(route, tmp_path):
    job, twin = route(compression := make("onebit"), SHAPES), route(make("onebit"), SHAPES)
    for step in range(2):
        with pytest.raises(RuntimeError, match="save or load while rank 1 went on"):
            train(job, [9]) if RANK else hc.save(compression, tmp_path / "state")
        assert_same_means(train(job, [step]), train(twin, [step]))


@pytest.mark.routes(*TRANSPORTS)
def test_rank_0_says_what_it_waits_for_and_a_late_rank_still_saves(
    route, tmp_path, monkeypatch, recwarn
):
    train(route(compression := make("onebit"), SHAPES), [0])
    monkeypatch.setattr("hvd_compress.checkpoint.transfer.PATIENCE_SECONDS", 0.01)
    time.sleep(RANK)
    hc.save(compression, tmp_path / "state")
    warned = any("save is still waiting" in str(warning.message) for warning in recwarn)
    assert warned == (tmp_path / "state").exists() == (RANK == 0)


@pytest.mark.routes(*TRANSPORTS)
def test_a_truncated_checkpoint_is_refused_on_every_rank(route, tmp_path):
    compression, path = make("onebit"), tmp_path / "state"
    job, twin = route(compression, SHAPES), route(make("onebit"), SHAPES)
    train(job, [0])
    hc.save(compression, path)
    if RANK == 0:
        path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="truncated"):
        hc.load(compression, path)
    assert_same_means(train(job, [1]), train(twin, [0, 1]))


@pytest.mark.parametrize("fault", ["seed", "compressor", "version", "shape"])
def test_ranks_that_differ_all_raise_and_name_the_difference(route, fault, monkeypatch):
    if fault == "shape" and route.__name__ == "Ddp":
        fault = "seed"  # DDP compares shapes itself.
    odd = fault if RANK == 1 else None
    compression = make("topk" if odd == "compressor" else "onebit", seed=int(odd == "seed"))
    shapes = {"w": (9,) if odd == "shape" else (8,)}
    if odd == "version":
        monkeypatch.setattr("hvd_compress.exchange.handshake.__version__", "0.0.1")
    named = r"\(8,\).*\(9,\)" if fault == "shape" else fault
    with pytest.raises(Exception, match=f"ranks disagree on .*{named}"):
        route(compression, shapes).step(draw(0, shapes)[RANK])


@pytest.mark.ranks(2, 3)
def test_a_users_codec_gets_feedback_buckets_and_exchange(route):
    compression = hc.Compressor(Ternary(0.5), min_bytes=0, exchange="sharded", bucket_bytes=9000)
    job = route(compression, SHAPES)
    sent = sum(train(job, [0])["matrix"] for _ in range(4))
    assert relative_error(sent + pending(compression), 4 * mean_of(draw(0))) < 1e-5
    assert compression.stats().ratio > 10


@pytest.mark.routes(*TRANSPORTS)
def test_auto_settles_alike_on_all_ranks_and_loses_nothing(route):
    compression = hc.Auto(min_bytes=0)
    job = route(compression, SHAPES)
    sent = sum(train(job, [0])["matrix"].astype(float) for _ in range(50))
    assert relative_error(sent + pending(compression), 50 * mean_of(draw(0))) < 1e-5
    (note,) = set(hvd.allgather_object(compression.stats().notes[0]))
    assert note.startswith("Auto chose")


@pytest.mark.ranks(1)
def test_one_rank_trains_normally(route):
    compression = make("onebit")
    assert_same_means(train(route(compression, SHAPES), [0]), draw(0)[0])
    assert "one rank" in str(compression.stats())
    job = route(make("onebit", momentum=0.5), SHAPES)
    np.testing.assert_allclose(train(job, [0, 0])["matrix"], 1.75 * draw(0)[0]["matrix"], 1e-6)
