"""What travels during the backward pass under DDP and FSDP2, on 2 hosts of 2."""

import contextlib
import math
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import hvd_compress as hc
from hvd_compress.config.options import Options
from hvd_compress.torch import attach
from hvd_compress.torch.fsdp import overlap
from hvd_compress.transport import torch_distributed
from hvd_compress.transport.group import Progress
from hvd_compress.transport.scheduler import THREAD_NAME
from hvd_compress.transport.torch_peers import BatchedPeers, TaggedPeers
from tests.support import make

from .fsdp_world import (
    RANK,
    Network,
    assert_close,
    assert_identical,
    job,
    loss,
    mesh,
    shard,
    train,
)

LAYERS, PATIENCE_SECONDS = 6, 30


@pytest.fixture
def sends(monkeypatch):
    """The receiver of each message that this rank has sent."""
    peers, isend = [], dist.isend
    monkeypatch.setattr(dist, "isend", lambda *given: peers.append(given[1]) or isend(*given))
    return peers


@contextlib.contextmanager
def in_turns(progress):
    """Send as on NCCL, but through Gloo."""

    def connect(group, device):
        peers = BatchedPeers(group, device, queues=False)
        peers.progress = progress
        return peers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_distributed, "TaggedPeers", connect)
        yield


def stack(compression, group=None):
    """Each layer is a bucket both of DDP's and of the compressor's."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(LAYERS)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.005, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    attach(compression, model, optimizer)
    return model, optimizer


def one_layer_a_bucket(hierarchical, **options):
    size = 10240 // (1 + hierarchical)
    return hc.OneBit(hierarchical=hierarchical, bucket_bytes=size, min_bytes=0, **options)


@pytest.mark.parametrize("hierarchical", [True, False])
def test_ddp_sends_every_round_of_the_earlier_buckets_before_the_last_gradient(hierarchical, sends):
    model, optimizer = stack(one_layer_a_bucket(hierarchical, exchange="sharded"))
    train(model, optimizer, range(2))
    # The roll call and the vote each cross once, and are passed on once.
    a_bucket, began = 4 if hierarchical else 5, len(sends)

    def wait_for_rounds(gradient):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(sends) - began < 2 + a_bucket * (LAYERS - 2):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    model.module[0].weight.register_hook(wait_for_rounds)
    train(model, optimizer, [2])
    assert len(sends) - began == 4 + a_bucket * LAYERS
    if hierarchical:  # Its host's other rank, and its column's.
        assert set(sends) == {RANK ^ 1, RANK ^ 2}


@pytest.mark.parametrize("progress", [Progress.QUEUE, Progress.CALLER], ids=lambda p: p.name)
@pytest.mark.parametrize("front_end", ["flat", "two levels", "fsdp"])
def test_batches_in_turns_give_the_bits_of_tagged_messages(front_end, progress):
    def run():
        compression = one_layer_a_bucket(front_end == "two levels", exchange="sharded")
        return train(*(job if front_end == "fsdp" else stack)(compression), range(4))

    with in_turns(progress):
        got = run()
    assert_identical(got, run())


@pytest.mark.parametrize("late_handshake", [False, True])
def test_a_collective_in_the_backward_pass_may_follow_one_ranks_last_bucket(late_handshake):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.images, self.head = nn.Linear(48, 48), nn.Linear(48, 1)

        def forward(self, x, table):
            seen = self.images(x) if RANK else 0
            return self.head(all_to_all_single(torch.empty(16, 48), table * x, group=tables) + seen)

    def run(compression):
        model = DistributedDataParallel(Mixture(), find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if compression:
            compression._runtime.provisional = late_handshake
            attach(compression, model, optimizer)
        table = torch.ones(48, requires_grad=True)
        return train(model, optimizer, range(2), lambda m, s: loss(m, s, table=table).backward())

    tables = dist.new_group()
    assert_close(run(make("none")), run(None))


@pytest.mark.parametrize("late_handshake", [False, True])
def test_two_models_may_get_their_last_gradients_in_another_order_on_each_rank(late_handshake):
    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.images, self.head = nn.Linear(48, 48), nn.Linear(48, 1)

        def forward(self, x, experts):
            return self.head(experts(x + self.images(x) if RANK else x))

    def run(name):
        torch.manual_seed(0)
        experts = DistributedDataParallel(nn.Linear(48, 48), process_group=dist.new_group())
        backbone = DistributedDataParallel(Backbone(), find_unused_parameters=True)
        for model in (experts, backbone) if name else ():
            (compression := make(name))._runtime.provisional = late_handshake
            attach(compression, model)
        loss(backbone, 0, experts=experts).backward()
        return [weight.grad for model in (experts, backbone) for weight in model.parameters()]

    assert_close(run("none"), run(None))
    assert all(gradient.any() for gradient in run("onebit"))  # Its first step has more messages.


def test_one_ranks_last_gradient_may_come_in_a_nested_pass_before_a_collective():
    class Recomputed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.head = nn.Linear(48, 1)

        def forward(self, x, table):
            rows = all_to_all_single(torch.empty(16, 48), table * x, group=tables)
            return self.head(rows) if RANK else checkpoint(self.head, rows, use_reentrant=True)

    def run(compression):
        model = DistributedDataParallel(Recomputed())
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if compression:
            attach(compression, model, optimizer)
        table = torch.ones(48, requires_grad=True)
        return train(model, optimizer, range(2), lambda m, s: loss(m, s, table=table).backward())

    tables = dist.new_group()
    assert_close(run(make("none")), run(None))


def test_the_second_of_two_models_may_be_recomputed_on_one_rank():
    class Head(nn.Linear):
        def forward(self, x):
            return (
                checkpoint(super().forward, x, use_reentrant=True)
                if nested == RANK
                else super().forward(x)
            )

    def run():
        torch.manual_seed(0)
        models = list(map(DistributedDataParallel, [nn.Linear(48, 48), Head(48, 1)]))
        for model in models:
            attach(make("onebit"), model)
        loss(chain := nn.Sequential(*models), 0).backward()
        return [weight.grad for weight in chain.parameters()]

    nested = None
    wanted, nested = run(), 0
    assert_identical(run(), wanted)


@pytest.mark.parametrize("sharded", [False, True])
def test_dense_gradients_may_hide_behind_a_pass_that_ours_wait_for(sharded, monkeypatch):
    now = [0]
    monkeypatch.setattr("hvd_compress.stats.ledger.perf_counter", lambda: now[0])
    (compression := make("onebit"))._runtime.provisional = True  # So DDP's handshake comes last.
    network, how = Network(), {"find_unused_parameters": True, "bucket_cap_mb": 0.005}
    attach(
        compression, model := shard(network) if sharded else DistributedDataParallel(network, **how)
    )
    network.first.register_forward_hook(
        lambda module, *_: module.weight.register_hook(lambda _: now.insert(0, 1)) and None,
        prepend=True,
    )
    loss(model, 0).backward()
    assert compression.stats()._span_seconds == 1


def test_two_models_in_one_pass_keep_their_roll_calls_apart(monkeypatch):
    def late_for_the_first_model(peers, flight):
        received = result(peers, flight)
        if RANK == 0 and threading.current_thread().name == THREAD_NAME:
            first = seen.setdefault("first", peers)
            time.sleep(0.05 * (peers is first))
        return received

    def run():
        jobs = [stack(hc.OneBit()) for _ in range(2)]
        sum(loss(model, step) for step, (model, _) in enumerate(jobs)).backward()
        return [weight.grad for model, _ in jobs for weight in model.parameters()]

    wanted, result, seen = run(), TaggedPeers.result, {}
    monkeypatch.setattr(TaggedPeers, "result", late_for_the_first_model)
    assert_identical(run(), wanted)


def test_two_sharded_models_in_one_pass_may_differ_among_replicas():
    def backward(_, step):
        (loss(first, step) + loss(second, step, spare=step == 3 and RANK > 1)).backward()

    (first, _), (second, optimizer) = job(make("none"), Network(33)), job(make("none"))
    got = train(second, optimizer, range(4), backward)
    second, optimizer = job(make("none"))
    assert_identical(
        got,
        train(
            second,
            optimizer,
            range(4),
            lambda model, step: loss(model, step, spare=step == 3 and RANK > 1).backward(),
        ),
    )


def test_a_static_graph_may_be_recomputed():
    def run(compression):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(48, 1), static_graph=True)
        if compression:
            attach(compression, model)
        x = torch.full((2, 48), float(RANK), requires_grad=True)
        checkpoint(model, x, use_reentrant=True).sum().backward()
        return [weight.grad for weight in model.parameters()]

    assert_close(run(make("none")), run(None))


def test_a_signal_between_two_messages_loses_neither(monkeypatch):
    def interrupt(*given):
        monkeypatch.undo()
        work = isend(*given)
        signal.raise_signal(signal.SIGUSR1)
        return work

    model, optimizer = job(make("none"))
    train(model, optimizer, range(2))
    isend, before = dist.isend, signal.signal(signal.SIGUSR1, signal.default_int_handler)
    monkeypatch.setattr(dist, "isend", interrupt)
    with pytest.raises(KeyboardInterrupt):
        loss(model, 9).backward()
    signal.signal(signal.SIGUSR1, before)
    model.reset_iter_state()
    assert_close(train(model, optimizer, [2]), train(*job(), range(3)))


def test_waiting_for_a_slow_rank_is_not_booked_as_coding():
    model, optimizer = stack(compression := hc.OneBit())
    train(model, optimizer, range(2))
    dist.barrier()
    before = compression.stats()
    time.sleep(RANK == 3)
    train(model, optimizer, [2])
    stats = compression.stats(since=before)
    assert RANK == 3 or stats.codec_seconds < stats.wait_seconds


def test_ranks_on_both_sides_of_the_warm_up_raise():
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][RANK // 2]
    model, optimizer = stack(hc.OneBit(warmup_steps=1), pair)
    loss(model, 0).backward()
    if RANK % 2:
        optimizer.zero_grad()
    optimizer.step()
    with pytest.raises(ValueError, match=r"at steps \[1, 0\]"):
        train(model, optimizer, [1])


def test_fsdp_sends_during_the_backward_pass_and_only_the_exchange_crosses(sends, monkeypatch):
    model, optimizer = job(one_layer_a_bucket(False))
    train(model, optimizer, range(2))
    began, early = len(sends), []
    model.first.register_forward_hook(
        lambda module, *_: module.weight.register_hook(lambda _: early.append(len(sends))) and None,
        prepend=True,
    )
    groups, gather = [], dist.all_gather
    monkeypatch.setattr(dist, "all_gather", lambda *a, **k: groups.append(k) or gather(*a, **k))
    loss(model, 2).backward()
    assert early[0] > began + 1
    assert {how["group"] for how in groups} == {mesh().get_group("shard")}


def thaw(model):
    model.first.bias.requires_grad_(True)
    loss(model, 3).backward()


def overflow(model):
    (loss(model, 3) * (math.inf if RANK == 3 else 1)).backward()
    model.zero_grad()


def reduce_twice(model):
    (loss(model, 3) + loss(model, 8)).backward()


def differentiate_the_input(model):
    loss(model, 3).backward()
    x = torch.ones(2, 48, requires_grad=True)
    torch.autograd.grad(model(x).sum(), x)


def fail_and_reset(model):
    def fail(module, inputs, output):
        output.register_hook(lambda gradient: 1 / 0)

    with model.first.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        loss(model, 9).backward()
    model.reset_iter_state()
    model.zero_grad()
    loss(model, 3).backward()


def accumulate(model):
    model.set_requires_all_reduce(False)
    loss(model, 8).backward()
    model.set_requires_all_reduce(True)
    loss(model, 3).backward()


SURPRISES = {
    "none": (lambda model: loss(model, 3).backward(), False),
    "accumulation": (accumulate, False),
    "an overflow": (overflow, False),
    "another head": (lambda model: loss(model, 3, spare=True).backward(), True),
    "another head on one replica": (lambda model: loss(model, 3, spare=RANK > 1).backward(), True),
    "a thawed weight": (thaw, True),
    "a second reduction": (reduce_twice, True),
    "a gradient of the input": (differentiate_the_input, True),
    "an error": (fail_and_reset, True),
}


@pytest.mark.parametrize("surprise", SURPRISES)
def test_fsdps_forecast_changes_no_bit_where_the_residuals_have_a_copy(surprise, monkeypatch):
    def backward(model, step):
        unusual(model) if step == 3 else loss(model, step).backward()

    def run():
        network, compression = Network(), one_layer_a_bucket(False)
        network.first.bias.requires_grad_(False)
        model, optimizer = job(compression, network)
        for module in (model.first, model.second, model):  # So the gradients are multiplied.
            module.set_gradient_divide_factor(4)
            module.set_force_sum_reduction_for_comms(True)
        return train(model, optimizer, range(5), backward), "passes differ" in str(
            compression.stats()
        )

    unusual, misses = SURPRISES[surprise]
    got, paused = run()
    monkeypatch.setattr(overlap.Forecast, "holds", False)
    assert_identical(got, run()[0])
    assert paused == misses


@pytest.mark.parametrize("where", ["the codec", "the context"])
def test_an_error_on_one_rank_under_a_forecast_raises_on_all(where, monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    model, optimizer = job(compression := make("fp16"))
    train(model, optimizer, range(3))
    errors = pytest.raises((MemoryError, RuntimeError), match=r"no room|failed within")
    with monkeypatch.context() as patch, errors:
        if RANK == 1 and where == "the codec":
            patch.setattr(type(compression.codec), "encode_bucket", fail)
        elif RANK == 1:
            patch.setattr(Options, "current_scale", fail)
        train(model, optimizer, [9])
    assert_identical(train(model, optimizer, [3, 4]), train(*job(make("fp16")), range(5)))
