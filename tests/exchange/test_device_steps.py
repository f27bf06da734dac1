"""Whole steps on a device: the host's results, for few operations and one wait."""

import numpy as np
import pytest
import torch

from benchmarks.device import billion_shapes, count_step, gpt2_shapes
from benchmarks.inprocess import World
from hvd_compress import OneBit, from_config
from hvd_compress.exchange import Exchange, Outcome, StepContext
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.kernels.triton import INTERPRETED
from hvd_compress.plan.buckets import make_plan
from hvd_compress.state import TensorSpec
from hvd_compress.torch.horovod.speculation import Speculation
from hvd_compress.torch.work import TensorWork
from hvd_compress.transport.topology import arrange
from tests.kernels.on_device import DEVICE, TRITON, on_host
from tests.support import MAIN, assert_same_bits, make

from .job import SHAPES, Job, assert_same_means

EVERYONE = range(len(SHAPES))
counted = pytest.mark.skipif(not INTERPRETED, reason="the counts are taken on CPU tensors")
front_ends = pytest.mark.parametrize("front_end", ["ddp", "horovod"])
back_ends = pytest.mark.parametrize("kernels", [TRITON, TorchKernels(DEVICE)], ids=lambda k: k.name)


def own_gradients(job, step, rank):
    return [torch.tensor(g, device=DEVICE).ravel() for g in job.draw(step)[rank].values()]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, "none", "bf16", "powersgd-batched"])
def test_steps_give_the_means_and_errors_of_the_host(name):
    options = {"momentum": 0.5, "weight_decay": 0.1, "ef": True, "warmup_steps": 1}
    options.update({"exchange": "sharded"} if name in ("onebit", "topk") else {})
    device, host = (Job(lambda: make(name, **options), 3, kernels=k) for k in (TRITON, None))
    weights = host.draw(99)[0]
    for step in range(3):
        got, wanted = (job.step(job.draw(step), weights) for job in (device, host))
        if name.startswith("powersgd"):
            np.testing.assert_allclose(got["matrix"], wanted["matrix"], atol=0.02)
        else:
            assert_same_means(got, wanted)
    errors = [job.compressors[1].stats().relative_error for job in (device, host)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    gradients = host.draw(3)
    gradients[2]["vector"][1299] = np.inf
    device.step(gradients, weights)
    assert not device.finite


@pytest.mark.slow
@back_ends
@pytest.mark.parametrize("ordered", [False, True], ids=["named", "ordered"])
@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd-batched"])
def test_a_changed_gradient_vetoes_the_means_on_all_ranks(name, ordered, kernels):
    job = Job(lambda: make(name), world=World(2, ordered), kernels=kernels)

    def attempt(rank, change):
        work = TensorWork(job.cluster.exchanges[rank], StepContext(revocable=True))
        step, own = work.attempt, own_gradients(job, 0, rank)
        (early := Speculation(work)).add(EVERYONE, own)
        own[0].view(torch.int32)[4321] ^= change and rank == 1
        given = [gradient.clone() for gradient in own]
        step.add(EVERYONE, own)
        early.verify()
        outcome = step.wait()
        step.commit()
        return outcome, step.withdrawn, all(map(torch.equal, given, own)), on_host(own[0])

    first = job.cluster.world.each(lambda rank: attempt(rank, True)[:3])
    assert first == [(Outcome.WITHDRAWN, False, True), (Outcome.WITHDRAWN, True, True)]
    wanted = Job(lambda: make(name), kernels=kernels).train([0])["matrix"].ravel()
    for outcome, _, _, mean in job.cluster.world.each(lambda rank: attempt(rank, False)):
        assert outcome is Outcome.FINITE
        assert_same_bits(mean, wanted)


@back_ends
@pytest.mark.parametrize("objection", ["UNEVEN", "FROZEN", "RECOUNTED", "RENEW", "ranks disagree"])
def test_a_roll_call_that_is_read_last_still_leaves_the_gradients_alone(objection, kernels):
    job = Job(lambda: make("fp16", momentum=0.5), world=World(2, ordered=True), kernels=kernels)

    def run(rank):
        exchange = job.cluster.exchanges[rank]
        step = exchange.start(StepContext())
        step.add(EVERYONE, own_gradients(job, 0, rank))
        step.wait()
        if rank and objection in ("RECOUNTED", "ranks disagree"):
            step.abort()
        else:
            step.commit(tentative=objection in ("RECOUNTED", "UNEVEN"))
        if rank and objection == "RENEW":
            exchange.retire()
            return
        frozen, digest = [0] * (rank and objection == "FROZEN"), rank * (objection == "UNEVEN")
        step = exchange.start(StepContext(frozen=frozen, accumulated_digest=digest))
        step.add(EVERYONE, own := own_gradients(job, 1, rank))
        if objection.isupper():
            assert step.wait() is Outcome[objection]
        else:
            with pytest.raises(ValueError, match=objection):
                step.wait()
        assert all(map(torch.equal, own, own_gradients(job, 1, rank)))

    job.cluster.world.each(run)


@counted
@front_ends
@pytest.mark.parametrize("ranks", [2, 16])
def test_a_step_of_gpt2_takes_at_most_120_operations_and_one_wait(ranks, front_end):
    counts = count_step(OneBit(ef=True), gpt2_shapes(), ranks, front_end)
    assert counts["launches"] > 20 and counts.operations <= 120 and counts["waits"] == 1


@counted
def test_a_step_that_updates_the_scales_takes_one_more_launch_and_wait():
    plain, sampled = (
        count_step(OneBit(), [(130, 130)] * 20, 2, "ddp", sampled=flag) for flag in (False, True)
    )
    assert [sampled[kind] - plain[kind] for kind in ("launches", "waits")] == [1, 1]


@pytest.mark.parametrize(
    ("config", "hosts", "most"),
    [
        ({}, "aa", 16),
        ({"bucket_bytes": " Auto"}, "aabb", 16),
        ({"exchange": "gather"}, "aaaa", 33),  # Horovod's limit on a gather's bytes comes first.
        ({"bucket_bytes": 16 << 20}, "aa", None),
        ({"compressor": "topk", "k": 0.01}, "aa", None),
        ({"compressor": "powersgd", "batched": True}, "aa", None),
    ],
)
def test_by_default_a_device_joins_the_hosts_buckets(config, hosts, most):
    runtime = from_config({"compressor": "onebit", **config})._runtime
    specs = [TensorSpec(str(i), shape) for i, shape in enumerate(billion_shapes()[1::2])]
    specs = [spec for spec in specs if len(spec.shape) == 2]
    given = specs, range(len(specs)), runtime.options, runtime.codec, 0, len(hosts)
    where = [None] * len(specs), arrange(hosts, "auto", False)
    host, device = (make_plan(*given, *where, on_device).buckets for on_device in (False, True))
    assert len(host) > 64
    assert most / 2 < len(device) <= most if most else len(device) == len(host)
    assert sum(bucket.pieces["size"].sum() for bucket in device) == sum(s.size for s in specs)


@pytest.mark.parametrize("exchange", ["gather", "sharded"])
def test_joined_buckets_take_the_hosts_state_and_give_its_means(exchange, monkeypatch, tmp_path):
    monkeypatch.setattr("hvd_compress.config.options.DEFAULT_BUCKET_BYTES", 2048)
    shapes, kernels = {**SHAPES, "matrix": (100, 90)}, TorchKernels(DEVICE)
    host = Job(lambda: make("onebit", exchange=exchange, bucket_bytes=2048), 3, shapes)
    device = Job(lambda: make("onebit", exchange=exchange), 3, shapes, kernels=kernels)
    if exchange == "gather":  # Shards' residuals would be folded into those of whole tensors.
        host.train([0])
        host.save(tmp_path / "state")
        device.load(tmp_path / "state")
    assert_same_means(device.train([1, 2]), host.train([1, 2]))
    few, many = (len(job.cluster.exchanges[0]._pipeline.plan.buckets) for job in (device, host))
    assert few < many


@counted
@front_ends
@pytest.mark.parametrize("ranks", [2, 16])
def test_one_bucket_takes_at_most_12_launches_whatever_its_tensors(ranks, front_end):
    few, many = (
        count_step(OneBit(ef=True, momentum=0.9), [(130, 130), (7,)] * n, ranks, front_end)
        for n in (1, 50)
    )
    assert 4 <= few["launches"] == many["launches"] <= 12


@counted
@front_ends
def test_a_step_moves_at_most_six_times_the_gradients_bytes(front_end, monkeypatch):
    monkeypatch.setattr("hvd_compress.state.arenas._FEW_VALUES", 0)  # As for a large model.
    counts = count_step(OneBit(ef=True), [(128, 256)], 2, front_end, run_kernels=True)
    assert 4 < counts["bytes"] / (4 * 128 * 256) <= 6


@counted
@pytest.mark.parametrize("name", [name for name in MAIN if name != "onebit"])
def test_no_codec_waits_twice_or_works_more_with_more_ranks(name):
    exchange = {"exchange": "sharded"} if name in ("topk", "quantize-4", "dithering") else {}
    few, many = (count_step(make(name, **exchange), [(300, 300)] * 4, n, "ddp") for n in (4, 16))
    assert few["waits"] == many["waits"] == 1
    assert many.operations <= few.operations


@pytest.mark.skipif(INTERPRETED, reason="there is no GPU")
@pytest.mark.parametrize("name", MAIN)
def test_on_a_gpu_nothing_waits_before_the_end_of_a_step(name):
    from benchmarks.device import Counts, Echo

    specs = [TensorSpec("w", (300, 300))]
    exchange = Exchange(make(name)._runtime, specs, Echo(4, True, Counts()), TRITON)
    for mode in ("default", "error"):
        gradient = torch.randn(300 * 300, device=DEVICE)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            step = exchange.start(StepContext())
            step.add([0], [gradient])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert step.wait() is Outcome.FINITE
        step.commit()
