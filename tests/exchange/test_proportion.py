"""A rotated codec's noise follows the size of each weight's gradient, down to none at all."""

import itertools

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.exchange import Outcome, StepContext
from hvd_compress.exchange.scales import Scales
from hvd_compress.kernels import scaled_sides
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.transport.union import Union
from tests.kernels.on_device import TRITON
from tests.support import FIXTURES, assert_same_bits, make, normal, relative_error

from .job import Job, assert_same_means, mean_of
from .test_levels import on

ROTATED = ["onebit", "sketch", "quantize-rotated"]
#: Gathered, sharded, and each of those between hosts.
layouts = pytest.mark.parametrize("layout", ["1x2", "1x3", "2x2", "3x2"])
SHAPE = 96, 200


def job_on(layout, name="onebit", shape=SHAPE, kernels=None, **options):
    return on(
        layout, lambda: make(name, bucket_bytes=30_000, **options), {"w": shape}, kernels=kernels
    )


def times(job, step, sizes):
    return [{"w": own["w"] * np.float32(sizes)} for own in job.draw(step)]


def noise_of(job, sizes, steps):
    """The mean square of each weight's noise, over the second half of these steps."""
    errors = [job.step(g := times(job, step, sizes))["w"] - mean_of(g, "w") for step in steps]
    return np.mean(np.square(errors[len(errors) // 2 :]), 0)


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((7,), (0, 0)),
        ((0, 3), (0, 0)),
        ((50, 1024), (1024, 0)),
        ((64, 32, 3, 3), (288, 64)),
        ((3, 3, 32, 64), (64, 288)),
    ],
)
def test_convolutions_of_either_framework_are_cut_between_inputs_and_outputs(shape, sides):
    assert scaled_sides(shape) == sides


@layouts
@pytest.mark.parametrize(
    ("name", "axis"), [*itertools.product(ROTATED[::2], (0, 1)), ("sketch", 1)]
)
def test_loud_lines_keep_their_noise_to_themselves(name, axis, layout, monkeypatch):
    """A sketch's means are mostly noise, so its scales take far longer to settle."""
    sizes = np.ones(SHAPE)
    (sizes.T if axis else sizes)[::24] = 100
    quiet = noise_of(job_on(layout, name), sizes, range(32))[sizes == 1].mean()
    monkeypatch.setattr(Scales, "sample", lambda _: None)
    even = noise_of(job_on(layout, name), sizes, range(32))[sizes == 1].mean()
    assert quiet < even / (2 if name == "sketch" else 8)


@pytest.mark.parametrize("before", [0, 0.01], ids=["zero", "quiet"])
@pytest.mark.parametrize("layout", ["1x2", "1x3"])
def test_a_column_that_turns_loud_costs_little_and_only_for_a_few_steps(
    layout, before, monkeypatch
):
    def errors():
        job, sizes = job_on(layout), np.ones(SHAPE)
        sizes[:, 5] = before
        noise_of(job, sizes, range(41))  # The scales are next updated four steps later.
        sizes[:, 5] = 1000
        return [np.delete(noise_of(job, sizes, [s]), 5, 1).mean() for s in range(41, 81)]

    ours = errors()
    monkeypatch.setattr(Scales, "sample", lambda _: None)
    even = errors()
    assert max(ours) < (12 if before else 1.3) * max(even)
    assert sum(ours[-10:]) < sum(even[-10:]) / 10


def mostly(values):
    """Whether they are not zero. A decoded value may be zero by chance."""
    return np.count_nonzero(values) > 0.7 * values.size


def masks():
    rows, columns = np.indices(SHAPE)
    return {
        "rows": rows % 3 > 0,
        "columns": columns % 7 > 0,
        "pruned": normal(SHAPE, 77) > 0.8,
        "triangle": rows > columns,
    }


@layouts
@pytest.mark.parametrize("mask", masks())
@pytest.mark.parametrize("name", ROTATED)
def test_weights_without_a_gradient_get_none_and_nothing_is_lost(name, mask, layout):
    """At first each rank has a gradient for only some of the others, as behind a ReLU."""
    job, kept, sent, given = job_on(layout, name, momentum=0), masks()[mask], 0, 0
    for step in range(6):
        gradients = times(job, step, kept)
        for rank, own in enumerate(gradients):
            own["w"] *= normal(SHAPE, 88, step, rank) > 1 - step
        mean = job.step(gradients)["w"]
        sent, given = sent + mean, given + mean_of(gradients, "w")
        assert not mean[given == 0].any() and mostly(mean[mean_of(gradients, "w") != 0])
    assert relative_error(sent + job.pending("w"), given) < 1e-5
    assert mostly(job.step(job.draw(6))["w"][~kept])


@layouts
@pytest.mark.parametrize("name", ROTATED)
def test_an_embeddings_rows_get_a_mean_only_in_steps_that_use_them(name, layout):
    job, sent, given = job_on(layout, name, (900, 16)), 0, 0
    messages = []
    for step in range(5):
        gradients = job.draw(step)
        for rank, own in enumerate(gradients):
            own["w"] *= normal((900, 1), 88, step, rank) > 1
        mean, exact = job.step(gradients)["w"], mean_of(gradients, "w")
        assert np.array_equal(mean.any(1), exact.any(1))
        sent, given = sent + mean, given + exact
        messages.append(job.compressors[0].stats().messages)
    assert relative_error(sent + job.pending("w"), given) < 1e-5
    assert len(set(np.diff(messages))) == 1 and messages[0] > np.diff(messages)[0]


@pytest.mark.parametrize("layout", ["1x2", "1x3"])
@pytest.mark.parametrize("name", ROTATED[:2])
def test_a_spikes_residual_does_not_linger_on_rows_that_are_no_longer_used(name, layout):
    job, used = job_on(layout, name, (200, 40)), np.arange(200)[:, None] % 2
    usual = noise_of(job, used, range(20)).mean()
    job.step(times(job, 20, 100))
    assert noise_of(job, used, range(21, 81 if name == "onebit" else 281)).mean() < 2 * usual


@pytest.mark.parametrize("layout", ["1x2", "1x3"])
@pytest.mark.parametrize("name", ROTATED[:2])
def test_the_noise_that_a_mask_removes_does_not_count_in_the_norm_or_the_gain(name, layout):
    job, kept = job_on(layout, name), normal(SHAPE, 77) > 1.3
    for step in range(30):
        mean = job.step(gradients := times(job, step, kept))["w"]
    exchange, found = (
        job.cluster.exchanges[0],
        np.linalg.norm(mean) / np.linalg.norm(mean_of(gradients, "w")),
    )
    assert exchange.step_gain([0]) == exchange.norm_inflation()[0] == pytest.approx(found, rel=0.15)


def test_no_rank_masks_or_gathers_if_one_may_wait_among_other_collectives():
    job, kept = job_on("1x2"), masks()["pruned"]

    def run(rank):
        work = job.cluster.exchanges[rank].start(StepContext())
        work.add([0], [own := times(job, 0, kept)[rank]["w"].ravel()])
        work.close(detached=rank == 1)
        work.wait()
        return own

    assert_same_bits(*(means := job.cluster.world.each(run)))
    assert mostly(means[0][~kept.ravel()])


def test_a_vector_and_a_sum_with_momentum_keep_their_masks():
    kept = normal(3000) > 0
    job = Job(lambda: make("onebit", momentum=0.5), 3, {"w": (3000,)}, summed=True)
    for step in range(3):
        mean = job.step(times(job, step, kept))["w"]
        assert not mean[~kept].any() and mostly(mean[kept])


def test_a_step_that_is_only_infinite_keeps_the_mask_too():
    job, kept = job_on("1x2"), masks()["pruned"]
    gradients = times(job, 0, kept)
    gradients[1]["w"].reshape(-1)[kept.argmax()] = np.inf
    mean = job.step(gradients)["w"]
    assert not mean[~kept].any() and np.isinf(mean[kept]).any() and not job.finite


def pruned_steps(job, steps):
    kept = masks()["pruned"][: job.shapes["w"][0]] & (np.arange(job.shapes["w"][0]) != 3)[:, None]
    sizes = np.exp(normal(SHAPE[1])) * kept
    return [job.step(times(job, step, sizes * (normal(kept.shape, step) > 0))) for step in steps][
        -1
    ]


@pytest.mark.parametrize("layout", ["1x3", "2x2"])
@pytest.mark.parametrize(
    "kernels", [TorchKernels(torch.device("cpu")), TRITON], ids=lambda k: k.name
)
def test_devices_give_the_same_bits(layout, kernels):
    ours, theirs = (job_on(layout, shape=(12, 200), kernels=k) for k in (kernels, None))
    assert_same_means(pruned_steps(ours, range(3)), pruned_steps(theirs, range(3)))


@layouts
def test_a_resume_is_bit_equal_and_another_size_keeps_the_mask(layout, tmp_path):
    first, second, other = job_on(layout), job_on(layout), job_on("1x5")
    pruned_steps(first, range(3))
    first.save(tmp_path / "state")
    for job in (second, other):
        job.load(tmp_path / "state")
    assert_same_means(pruned_steps(second, range(3, 6)), pruned_steps(first, range(3, 6)))
    assert not pruned_steps(other, [3])["w"][~masks()["pruned"]].any()


def test_format_5_opens_whole():
    job, stored = job_on("1x2", shape=(12, 200)), np.load(FIXTURES / "learnt-5.npz")
    job.load(FIXTURES / "learnt-5.hvdc")
    arrays = job.compressors[1].state_dict()["tensors"]["w"]["arrays"]
    assert arrays.keys() == {"residual", "squares", "silent"}
    for name, array in arrays.items():
        assert_same_bits(array, stored[name])
    mean = job.step([{"w": own} for own in stored["gradients"]])["w"]
    assert relative_error(mean, stored["mean"]) < 0.5 and not mean[~masks()["pruned"][:12]].any()


def attempt(job, step, end=lambda work, rank: work.commit()):
    """Each rank's outcome and mean."""

    def run(rank):
        own = job.cluster.exchanges[rank].kernels.adopt(job.draw(step)[rank]["w"].ravel())
        work = job.cluster.exchanges[rank].start(StepContext())
        work.add([0], [own])
        outcome = work.wait()
        end(work, rank)
        return outcome, np.asarray(own)

    return zip(*job.cluster.world.each(run))


def test_an_aborted_step_teaches_nothing():
    ours, theirs = job_on("1x2"), job_on("1x2")
    for job in (ours, theirs):
        pruned_steps(job, range(2))
    attempt(ours, 50, lambda work, rank: work.abort())
    assert_same_means(pruned_steps(ours, range(2, 4)), pruned_steps(theirs, range(2, 4)))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("cause", ["another run's state", "a step that one rank has dropped"])
def test_ranks_that_have_learnt_different_things_forget_them_before_any_mean(cause, on_device):
    kernels = TorchKernels(torch.device("cpu")) if on_device else None
    job, other = (
        Job(lambda: make("onebit"), 2, {"w": SHAPE}, world=World(2, on_device), kernels=kernels)
        for _ in range(2)
    )
    pruned_steps(job, range(2))
    if cause == "another run's state":
        other.train(range(2))
        job.compressors[1].load_state_dict(other.compressors[1].state_dict())
    else:
        attempt(job, 2, lambda work, rank: work.abort() if rank else work.commit(tentative=True))
    outcomes, means = attempt(job, 3)
    assert set(outcomes) == {Outcome.RECOUNTED}
    assert_same_bits(means[1], job.draw(3)[1]["w"].ravel())
    assert relative_error(job.train([3])["w"], mean_of(job.draw(3), "w")) < 1


def test_a_new_exchange_does_the_same():
    job, other = (Job(lambda: make("onebit"), 2, {"w": SHAPE}) for _ in range(2))
    pruned_steps(job, range(2))
    other.train(range(2))
    mixed = Job([job.compressors[0], other.compressors[1]], shapes={"w": SHAPE})
    assert mostly(mixed.train([2])["w"]) and mixed.finite


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_union_takes_few_bytes_whether_few_bits_are_set_or_many(ranks):
    world, unions, size = World(ranks), [Union("test") for _ in range(ranks)], 100_003
    for share, messages in [(0, 1), (1e-3, 2), (1e-3, 1), (0.5, 3), (0, 1), (0.02, 2)]:
        rng = np.random.default_rng(ranks)
        rows = rng.integers(256, size=(ranks, size), dtype=np.uint8) * (
            rng.random((ranks, size)) < share
        )
        for union, sent in world.each(lambda r, rows=rows: unions[r].of(world.groups[r], rows[r])):
            assert np.array_equal(union, np.bitwise_or.reduce(rows))
            assert len(sent) == messages and sum(sent) < ranks * (500 + min(6 * share, 1) * size)


@pytest.mark.parametrize(("shape", "method"), [((8, 256), "exact"), ((9, 256), "onebit")])
def test_a_model_of_a_few_kilobytes_is_sent_exactly(shape, method):
    job = Job(hc.OneBit, 2, {"w": shape})
    job.train([0])
    assert job.compressors[0].stats().tensors["w"].method.startswith(method)
