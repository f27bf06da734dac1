"""A step ends once and alike on all ranks, and its cost grows only with its buckets."""

import sys

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.exchange import Outcome, StepContext
from hvd_compress.kernels import Native
from hvd_compress.plan.buckets import make_plan
from hvd_compress.reducers import REDUCERS, StepNotes
from hvd_compress.state import Arenas, TensorSpec
from hvd_compress.torch.horovod.speculation import Speculation
from hvd_compress.torch.work import TensorWork
from hvd_compress.transport.group import Progress, complete
from tests.support import MAIN, assert_same_bits, make, normal

from .job import SHAPES, Job, assert_same_means

EVERYONE = range(len(SHAPES))
orders = pytest.mark.parametrize("ordered", [False, True], ids=["named", "ordered"])


def flat(job, step, rank):
    return [np.array(gradient).ravel() for gradient in job.draw(step)[rank].values()]


def arrays(job):
    return job.compressors[0].state_dict()["tensors"]["matrix"]["arrays"]


@orders
@pytest.mark.parametrize("stage", ["one tensor", "all tensors", "finished"])
@pytest.mark.parametrize("name", MAIN)
def test_an_aborted_step_leaves_nothing_of_its_gradients(name, stage, ordered):
    def run(dropped):
        options = {"momentum": 0.5, "weight_decay": 0.1, "ef": True, "bucket_bytes": 8000}
        job = Job(lambda: make(name, **options), 3, world=World(3, ordered))
        weights = job.draw(99)[0]
        job.step(job.draw(0), weights)
        before = arrays(job)

        def abort(rank):
            step, own = job.cluster.exchanges[rank].start(StepContext()), flat(job, dropped, rank)
            count = 1 if stage == "one tensor" else len(own)
            step.add(range(count), own[:count])
            if stage == "finished":
                step.decay(EVERYONE, flat(job, dropped, 0), [0.1] * len(own))
                assert step.wait() is Outcome.FINITE
            step.abort()
            step.commit()  # It has ended, so this does nothing.

        job.cluster.world.each(abort)
        for kept in {"momentum", "decay", "factor"} & set(before):
            np.testing.assert_allclose(arrays(job)[kept], before[kept], atol=1e-6)
        assert job.compressors[0].state_dict()["tensors"]["matrix"]["step"] == 1
        return job.step(job.draw(1), weights)["matrix"]

    np.testing.assert_allclose(run(50), run(60), atol=1e-5)


@orders
@pytest.mark.parametrize("name", MAIN)
def test_one_changed_bit_in_an_early_gradient_makes_all_ranks_redo_the_step(name, ordered):
    job = Job(lambda: make(name, bucket_bytes=8000), 3, world=World(3, ordered))
    twin, gradients = Job(lambda: make(name, bucket_bytes=8000), 3), job.draw(0)

    def attempt(rank, change):
        work = TensorWork(job.cluster.exchanges[rank], StepContext(revocable=True))
        own = list(map(torch.from_numpy, flat(job, 0, rank)))
        (early := Speculation(work)).add(EVERYONE, own)
        own[0].numpy().view(np.uint32)[4321] ^= change and rank == 1
        given = own[0].clone()
        work.add(EVERYONE, own)
        early.verify()
        outcome = work.attempt.wait()
        work.attempt.commit()
        return outcome, given, own[0]

    for outcome, given, left in job.cluster.world.each(lambda rank: attempt(rank, True)):
        assert outcome is Outcome.WITHDRAWN
        assert_same_bits(left, given)
    wanted = twin.step(gradients)["matrix"].ravel()
    for outcome, _, mean in job.cluster.world.each(lambda rank: attempt(rank, False)):
        assert outcome is Outcome.FINITE
        assert_same_bits(mean, wanted)
    assert job.compressors[0].stats().steps == 1


class Halves(hc.Codec):
    """A codec on the bucket protocol, which fails at one step, rank and stage if it is told to."""

    name = "halves"

    def __init__(self, fault=None):
        self.fault = fault

    def payload_size(self, size, ctx=None):
        return 2 * size

    def encode_bucket(self, bucket, payload):
        for piece in bucket:
            if [piece.ctx.step, piece.ctx.rank, piece.ctx.stage] == self.fault:
                raise MemoryError("no room")
            halves = piece.read().astype(np.float16)
            payload[piece.span] = halves.view(np.uint8)
            piece.subtract(halves)

    def decode_bucket(self, bucket, payloads):
        for piece in bucket:
            piece.write(payloads[:, piece.span].view(np.float16).mean(0, np.float32))


@pytest.mark.parametrize("exchange", ["gather", "sharded"])
def test_a_users_bucket_codec_gives_the_bits_of_the_built_in_one(exchange):
    options = {"ef": True, "momentum": 0.5, "min_bytes": 0, "exchange": exchange}
    ours, theirs = (
        Job(lambda: hc.FP16(**options)),
        Job(lambda: hc.Compressor(Halves(), **options)),
    )
    assert_same_means(theirs.train(range(4)), ours.train(range(4)))
    gradients = ours.draw(4)
    gradients[1]["vector"][7] = np.inf
    theirs.step(gradients)
    assert not theirs.finite


@orders
@pytest.mark.parametrize("stage", [0, 1])
def test_a_failure_on_one_rank_is_raised_on_all_and_the_next_step_trains(stage, ordered):
    options = {"min_bytes": 0, "exchange": "sharded", "bucket_bytes": 8000}
    job = Job(lambda: hc.Compressor(Halves([1, 2, stage]), **options), 3, world=World(3, ordered))
    job.train([0])

    def fail(rank):
        step = job.cluster.exchanges[rank].start(StepContext())
        step.add(EVERYONE, flat(job, 50, rank))
        with pytest.raises(MemoryError if rank == 2 else RuntimeError, match=r"no room|rank 2"):
            step.wait()

    job.cluster.world.each(fail)
    for compression in job.compressors:
        compression.codec.fault.clear()
    wanted = Job(lambda: hc.Compressor(Halves(), **options), 3).train([0, 1])
    assert_same_means(job.train([1]), wanted)


def test_ranks_that_disagree_on_whether_a_step_was_applied_all_raise():
    job = Job(lambda: make("onebit"))

    def run(rank):
        for number in range(2):
            step = job.cluster.exchanges[rank].start(StepContext())
            step.add(EVERYONE, flat(job, number, rank))
            if number:
                with pytest.raises(ValueError, match=r"at steps \[1, 0\]"):
                    step.wait()
            else:
                step.wait()
                step.abort() if rank else step.commit()

    job.cluster.world.each(run)


@pytest.mark.parametrize("copied", [True, False])
def test_state_that_is_read_within_a_step_has_nothing_of_that_step(copied, monkeypatch):
    if not copied:
        monkeypatch.setattr("hvd_compress.state.arenas._FEW_VALUES", 0)
    job = Job(lambda: make("onebit", momentum=0.5))
    job.train([0])
    before = job.compressors[0].state_dict()["tensors"]["matrix"]
    job.cluster.exchanges[0].start(StepContext()).add(EVERYONE, flat(job, 1, 0))
    within = job.compressors[0].state_dict()["tensors"]["matrix"]
    assert within["step"] == 1 and before["arrays"]["residual"].any()
    assert_same_bits(within["arrays"]["momentum"], before["arrays"]["momentum"])
    np.testing.assert_array_equal(
        within["arrays"]["residual"], copied * before["arrays"]["residual"]
    )


@pytest.mark.parametrize("name", MAIN)
def test_a_codec_is_a_value_that_compressors_may_share(name):
    codec = make(name).codec
    before = dict(vars(codec))
    job = Job(lambda: hc.Compressor(codec, min_bytes=0, seed=5))
    hc.Compressor(codec, seed=6, ef=False)
    assert_same_means(job.train(range(2)), Job(lambda: make(name, seed=5)).train(range(2)))
    assert vars(codec) == before


def test_two_reducers_chain_into_the_mean_over_rows_and_then_columns():
    specs, compression = [TensorSpec("w", (3000,))], make("none")
    rows, columns, options = (
        [World(3), World(3)],
        [World(2) for _ in range(3)],
        compression._runtime.options,
    )

    def run(rank):
        runtime, gradient = make("none")._runtime, normal(3000, rank)
        runtime.declare(specs)
        arenas = Arenas(runtime.store, specs, Native(), 0)
        arenas.tensors.bind("gradient", [0], [gradient])
        for group in (rows[rank // 3].groups[rank % 3], columns[rank % 3].groups[rank // 3]):
            plan = make_plan(specs, [0], options, compression.codec, group.rank, group.size, [None])
            (bucket,) = plan.buckets
            reducer = REDUCERS[bucket.exchange](bucket, group, Native(), arenas, "chain")
            assert complete(reducer.reduce(StepNotes()))()
        return gradient

    wanted = np.mean([normal(3000, rank) for rank in range(6)], 0)
    for mean in World(6).each(run):
        np.testing.assert_allclose(mean, wanted, atol=1e-6)


def count_calls(job, gradients, one_by_one=False):
    """The calls that Python makes on rank 0's own thread in a step after the first."""
    counts = {"calls": 0}

    def note(frame, event, argument):
        counts["calls"] += event in ("call", "c_call")

    def run(rank, counting):
        own = [gradient.clone() for gradient in gradients]
        sys.setprofile(note if counting and not rank else None)
        step = job.cluster.exchanges[rank].start(StepContext())
        for batch in [[i] for i in range(len(own))] if one_by_one else [range(len(own))]:
            step.add(batch, [own[index] for index in batch])
        step.wait()
        step.commit()
        sys.setprofile(None)

    for counting in (False, True):
        job.cluster.world.each(lambda rank, c=counting: run(rank, c))
    return counts


@pytest.mark.parametrize("name", [name for name in MAIN if name != "powersgd"])
def test_a_further_tensor_costs_the_core_no_python_call(name):
    def calls(count):
        shapes = {f"w{index}": (600 if index % 2 else 8,) for index in range(count)}
        job = Job(lambda: make(name, momentum=0.5, min_bytes=100), 2, shapes)
        return count_calls(job, [torch.ones(shape) for shape in shapes.values()])["calls"]

    # Waiting takes a varying number of calls.
    assert calls(2100) - calls(100) < 1000


def test_calls_grow_with_the_buckets_and_not_with_their_square():
    def calls(count):
        shapes = {f"w{index}": (512,) for index in range(count)}
        options, world = (
            {"bucket_bytes": 2048, "exchange": "sharded"},
            World(2, progress=Progress.CALLER),
        )
        job = Job(lambda: make("onebit", **options), 2, shapes, world=world)
        return count_calls(job, [torch.ones(512)] * count, one_by_one=True)["calls"]

    assert calls(600) < 7 * calls(100)
