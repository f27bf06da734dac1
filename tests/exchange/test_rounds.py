"""When and where a step's rounds go, for each way in which a group makes progress."""

import threading

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.cli.hosts import Layout
from hvd_compress.exchange import Outcome, StepContext
from hvd_compress.kernels import Native
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.plan import parts
from hvd_compress.state import TensorSpec
from hvd_compress.transport.group import Progress
from tests.support import make, normal

from .job import Job, assert_same_means
from .test_step import EVERYONE, Halves, flat

GROUPS = {
    "horovod": {},
    "tensorflow": {"ordered": True},
    "gloo": {"names_peers": True},
    "nccl": {"names_peers": True, "ordered": True, "progress": Progress.QUEUE},
    "mpi": {"names_peers": True, "ordered": True, "progress": Progress.CALLER},
}
LAYERS = {f"w{number}": (2048,) for number in range(6)}
PATIENCE_SECONDS = 20


def world(kind, layout):
    hosts = Layout.parse(layout).hosts
    return World(len(hosts), hosts=hosts, **GROUPS[kind])


def on(kind, layout, compressor, **how):
    ranks = world(kind, layout)
    return Job(compressor, ranks.size, world=ranks, **how)


@pytest.mark.parametrize("seed", range(40))
def test_every_kind_of_group_gives_the_same_bits(seed):
    rng = np.random.default_rng(seed)
    layout = str(rng.choice(["3x1", "2x2", "3x2", "3+1", "2+3+2", "1,0,2,0,1,0,2"]))
    name = str(rng.choice(["onebit", "topk", "randomk", "bf16", "powersgd", "none"]))
    options = {"hierarchical": ["auto", False][seed % 2], "bucket_bytes": 8000}
    kernels = TorchKernels(torch.device("cpu")) if seed % 5 == 0 else None
    ours, theirs = (
        on(kind, layout, lambda: make(name, **options), kernels=kernels)
        for kind in (list(GROUPS)[1 + seed // 2 % 4], "horovod")
    )
    assert_same_means(ours.train(range(2)), theirs.train(range(2)))


@pytest.mark.parametrize("kind", ["gloo", "nccl", "mpi"])
@pytest.mark.parametrize("hierarchical", [True, False])
@pytest.mark.parametrize("fault", [[1, 1, 0], [1, 1, 1], [1, 2, 1]], ids=str)
def test_a_relayed_vote_tells_all_of_a_failure_in_any_round(fault, hierarchical, kind):
    options = {"min_bytes": 0, "exchange": "sharded", "hierarchical": hierarchical}
    job = on(kind, "3+2+2", lambda: hc.Compressor(Halves(list(fault)), **options))
    job.train([0])

    def fail(rank):
        work = job.cluster.exchanges[rank].start(StepContext())
        work.add(EVERYONE, flat(job, 50, rank))
        with pytest.raises((MemoryError, RuntimeError), match=r"no room|failed within"):
            work.wait()

    job.cluster.world.each(fail)
    for compression in job.compressors:
        compression.codec.fault.clear()
    wanted = on("horovod", "3+2+2", lambda: hc.Compressor(Halves(), **options)).train([0, 1])
    assert_same_means(job.train([1]), wanted)


@pytest.mark.parametrize("kind", ["horovod", "tensorflow", "gloo", "nccl"])
@pytest.mark.parametrize("layout", ["3x1", "3x2"])
def test_all_rounds_of_a_bucket_start_while_the_caller_is_away(layout, kind, monkeypatch):
    size = 2048 * 4 // int(layout[-1])
    job = on(kind, layout, lambda: make("onebit", bucket_bytes=size), shapes=LAYERS)
    job.train([0])
    group, all_started = job.cluster.world.groups[0], threading.Event()
    early = job.cluster.exchanges[0].prepare(StepContext()).collectives[1:5]
    unstarted, start = {collective for own in early for collective in own}, group.start
    assert len(unstarted) == 4 * (4 if layout == "3x2" else 2)

    def note(collective):
        unstarted.discard(collective)
        if not unstarted:
            all_started.set()
        return start(collective)

    def step(rank):
        work, own = job.cluster.exchanges[rank].start(StepContext()), flat(job, 1, rank)
        work.add(range(4), own[:4])
        in_time = all_started.wait(PATIENCE_SECONDS)
        work.add([4, 5], own[4:])
        return in_time and work.wait() is Outcome.FINITE

    monkeypatch.setattr(group, "start", note)
    assert all(job.cluster.world.each(step))


@pytest.mark.parametrize(("layout", "rounds"), [("3x1", 2), ("3x2", 4)])
def test_where_only_the_caller_sends_no_first_round_waits_for_a_later_one(layout, rounds):
    size = 2048 * 4 // int(layout[-1])
    job = on("mpi", layout, lambda: make("onebit", bucket_bytes=size), shapes=LAYERS)
    job.train([0])
    turns = job.cluster.exchanges[0].prepare(StepContext()).turns
    assert turns[:4] == [[0, 1], [2], [3], [4]]
    assert len(turns) == 4 + rounds


@pytest.mark.parametrize(
    ("layout", "exchange", "trips"),
    [("3x1", "gather", 1), ("3x1", "sharded", 2), ("2x2", "gather", 1), ("2+3+2", "sharded", 2)],
)
def test_in_turns_the_roll_call_the_small_tensors_and_the_vote_add_no_trip(layout, exchange, trips):
    shapes = {"w": (4096,), **({"b": (8,)} if (layout, exchange) != ("3x1", "gather") else {})}
    job = on("nccl", layout, lambda: hc.OneBit(exchange=exchange), shapes=shapes)
    job.train([0])
    hosts, pipeline = job.cluster.world.hosts, job.cluster.exchanges[0].prepare(StepContext())
    assert len(pipeline.reducers) == len(shapes)
    rounds = list(map(iter, pipeline.collectives))
    peers = [
        {r for index in turn for r in next(rounds[index]).messages[0]} for turn in pipeline.turns
    ]
    assert sum(any(hosts[rank] != hosts[0] for rank in turn) for turn in peers) == trips


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize(("size", "senders"), [(2048, 1), (6144, 2), (12288, 3)])
def test_few_exact_values_cross_from_few_ranks_and_keep_their_bits(
    size, senders, kind, monkeypatch
):
    def run():
        job = on(kind, "3x3", lambda: hc.OneBit(exclude=["b"]), shapes={"b": (size,)})
        means = job.step(job.draw(0))
        pipelines = [exchange.prepare(StepContext()) for exchange in job.cluster.exchanges[:3]]
        peers = [{r for c in own.collectives[1] for r in c.messages[0]} for own in pipelines]
        return means, sum(max(own) >= 3 for own in peers)

    means, crossing = run()
    monkeypatch.setattr(parts, "_LEAST_MESSAGE_BYTES", 1)
    from_all, everyone = run()
    assert (crossing, everyone) == (senders, 3)
    assert_same_means(means, from_all)


@pytest.mark.parametrize("hierarchical", [True, False])
@pytest.mark.parametrize("exchange", ["gather", "sharded"])
def test_stats_count_relayed_bytes_and_no_more_leave_a_host_than_in_a_ring(exchange, hierarchical):
    def left_host(kind):
        options = {"exchange": exchange, "hierarchical": hierarchical}
        job = on(kind, "3x4", lambda: hc.OneBit(**options), shapes={"w": (512, 512)})
        groups = job.cluster.world.groups[:4]
        before = sum(group.bytes_to_other_hosts for group in groups)
        job.train([0])
        left = sum(group.bytes_to_other_hosts for group in groups) - before
        counted = sum(compression.stats().wire_bytes for compression in job.compressors[:4])
        assert counted == pytest.approx(left, rel=0.01)
        return left

    assert left_host("gloo") <= left_host("horovod")


@pytest.mark.parametrize("name", ["onebit", "randomk", "none", "fp16", "powersgd"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["2x4", "3x2"])
def test_inside_a_host_narrow_gradients_move_narrow_and_keep_their_bits(layout, dtype, name):
    def run(declared):
        ranks = world("gloo", layout)

        def step(rank):
            compression, group = make(name), ranks.groups[rank]
            specs = [TensorSpec("w", (300, 300), declared)]
            exchange = hc.exchange.Exchange(compression._runtime, specs, group, Native())
            before = group.bytes_sent - group.bytes_to_other_hosts
            gradient = torch.from_numpy(normal(90_000, rank)).to(getattr(torch, dtype))
            work = exchange.start(StepContext())
            work.add([0], [gradient])
            work.wait()
            return gradient, group.bytes_sent - group.bytes_to_other_hosts - before

        means, inside = zip(*ranks.each(step))
        return means, np.mean(inside)

    (got, inside), (wanted, _), each = run(dtype), run("float32"), int(layout[-1])
    assert all(map(torch.equal, got, wanted))
    dense = 2 * 90_000 * 2 * (each - 1) / each
    assert inside < dense * (0.6 if name == "onebit" else 1.02)


@pytest.mark.parametrize("layout", ["3x1", "2x2", "2+3"])
def test_a_save_on_one_rank_meets_the_others_roll_call_and_all_raise(layout, tmp_path):
    job = on("gloo", layout, lambda: make("onebit"))

    def go_on_or_save(rank):
        with pytest.raises(RuntimeError, match=r"rank 0 called hvd_compress\.save or load"):
            if rank == 0:
                hc.save(job.compressors[0], tmp_path / "state")
            work = job.cluster.exchanges[rank].start(StepContext())
            work.add(EVERYONE, flat(job, 0, rank))
            work.wait()

    job.cluster.world.each(go_on_or_save)


def test_ranks_with_different_codecs_raise_and_do_not_wait_for_messages_that_never_match():
    job = on("gloo", "2x1", lambda: make("onebit", warmup_steps=1))

    def step(rank):
        for number in range(2):
            work = job.cluster.exchanges[rank].start(StepContext())
            work.add(EVERYONE, flat(job, number, rank))
            if number:
                with pytest.raises(ValueError, match=r"at steps \[1, 0\]"):
                    work.wait()
            else:
                work.wait()
                work.abort() if rank else work.commit()

    job.cluster.world.each(step)
