"""Local steps in every front end, on hosts with latency between them."""

import copy
import functools
import os
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.cli.hosts import link_bytes
from hvd_compress.torch import attach
from hvd_compress.torch.ddp import replace_provisional
from hvd_compress.torch.local import hosts, steps
from hvd_compress.torch.work import local
from hvd_compress.transport.torch_ballots import StoredBallots
from tests.support import MAIN, make, relative_error

from . import local_world
from .fsdp_world import (
    RANK,
    SIZE,
    Network,
    assert_close,
    assert_equal_on_all_ranks,
    assert_identical,
    everyones,
    loss,
)
from .local_world import FRONT_ENDS, HOST, HOSTS, ByHand, Job, ddp, horovod, replicas

pytestmark = pytest.mark.ranks(3, 4)
each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)
main_front_ends = pytest.mark.parametrize(
    "front_end", [each for each in FRONT_ENDS if each is not replicas]
)
only_ddp = pytest.mark.skipif(ddp not in FRONT_ENDS, reason="this torch cannot regroup DDP")
only_horovod = pytest.mark.skipif(horovod not in FRONT_ENDS, reason="there is no Horovod")
sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5)
close = functools.partial(assert_close, tolerance=1e-4)


def exact(local_steps=3, **options):
    return make("none", local_steps=local_steps, **options)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays])


@each_front_end
def test_hosts_train_alone_and_are_identical_after_each_round(front_end):
    job = Job(front_end, exact(outer_lr=0.7, outer_momentum=0.6))
    wanted = ByHand(rate=0.7, momentum=0.6)
    for start in (0, 3):
        close(job.train([start, start + 1]), wanted.train([start, start + 1]))
        wanted.train([start + 2])
        close(got := job.train([start + 2]), wanted.meet())
        assert_equal_on_all_ranks(got)
    job.train([6]), wanted.train([6])
    with torch.no_grad():  # FSDP keeps the root's weights gathered after this.
        loss(job.model, 0)
    for _ in range(2):
        job.compression.meet()
    close(job.weights(), wanted.meet())
    job.train(range(7, 10)), wanted.train(range(7, 10))
    close(job.weights(), wanted.meet())
    stats = job.compression.stats()
    assert (stats.steps, stats.meetings) == (10, 4) and "met 4 times" in str(stats)


def test_what_the_codec_leaves_unsent_is_fed_back():
    """The hosts make one change again and again, whose coding errors must cancel."""

    def error(ef):
        job = Job(FRONT_ENDS[-1], make("topk", k=0.25, local_steps=1, ef=ef, exchange="gather"))
        start = flat(job.weights())
        job.optimizer.param_groups[0]["lr"] = 0
        for step in range(12):
            job.backward(step), job.skip()
            for weight in job.network.parameters():
                local(weight).add_(
                    torch.linspace(1, 2, local(weight).numel()).view_as(local(weight))
                )
            job.compression.meet()
        return relative_error(flat(job.weights()) - start, np.full_like(start, 18))

    assert error(ef=True) < 0.45 and error(ef=False) > 0.65


@pytest.mark.parametrize("name", [*MAIN, "auto"])
def test_every_codec_moves_the_hosts_alike_and_the_right_way(name):
    job, wanted = Job(FRONT_ENDS[0], make(name, local_steps=2)), ByHand()
    start = flat(job.weights())
    wanted.train(range(2))
    change, got = flat(wanted.meet()) - start, job.train(range(2))
    assert_equal_on_all_ranks(got)
    moved = flat(got) - start
    assert moved @ change > 0.25 * np.linalg.norm(moved) * np.linalg.norm(change)


@each_front_end
def test_nothing_crosses_the_link_between_meetings(front_end, tmp_path):
    """The hosts take their steps in turns, so one that waited for the other would hang."""

    def sent():
        time.sleep(0.1)  # Acknowledgements are still on their way.
        return link_bytes()

    def await_hosts(count):
        while len(list(folder.iterdir())) < sum(host < count for host in HOSTS):
            time.sleep(0.01)

    folder = everyones(tmp_path)[0]
    network = Network(512, 2048)
    network.register_buffer("table", torch.ones(1 << 18))
    job = Job(front_end, hc.OneBit(local_steps=4), network)
    job.train(range(4))
    await_hosts(HOST)
    earlier, first = job.compression.stats(), sent()
    job.train(range(3))
    second, between = sent(), job.compression.stats(since=earlier)
    (folder / str(RANK)).touch()
    await_hosts(2)
    assert (between.steps, between.wire_bytes) == (3, 0) and "have not met" in between.verdict
    job.train([3])
    stats, third = job.compression.stats(since=earlier), sent()
    share = HOSTS.count(HOST) * stats.wire_bytes
    assert 100 < stats.ratio < 180 and stats.saved_range[1] > stats.saved_range[0]
    if "CASES_FRAMEWORK" not in os.environ:  # Horovod's coordinator asks for work when idle too.
        assert second - first < 400 and share < third - first < 1.25 * share


def test_with_no_first_level_each_rank_is_on_its_own():
    job, wanted = Job(FRONT_ENDS[-1], exact(2, hierarchical=False)), ByHand(hosts=range(SIZE))
    close(job.train([0]), wanted.train([0]))
    wanted.train([1])
    close(job.train([1]), wanted.meet())


@each_front_end
@pytest.mark.parametrize("talks", [False, True], ids=["silent", "talks"])
def test_a_host_may_skip_the_update_before_a_meeting(front_end, talks, monkeypatch):
    """A loop that `talks` has a collective after each step, where that host then waits."""
    monkeypatch.setattr(steps, "PATIENCE_SECONDS", 0.3 if talks else 30)
    if front_end is replicas:
        monkeypatch.setattr(hosts, "make_ballots", StoredBallots)
    job, wanted = Job(front_end, exact(2), optimizer=sgd), ByHand(optimizer=sgd)
    job.train([0]), wanted.train([0])
    job.backward(1), wanted.backward(1)
    job.skip() if HOST == 1 else job.optimizer.step()
    wanted.update(only=[0])
    if talks:
        everyones(None)
    wanted.backward(2, only=[0, 1] if talks else [1])  # These meet only after that pass.
    wanted.meet()
    if not talks:
        wanted.backward(2, only=[0])
    wanted.update()
    monkeypatch.setattr(steps, "PATIENCE_SECONDS", 30)
    close(job.train([2]), wanted.weights())
    wanted.train([3])
    close(job.train([3]), wanted.meet())
    job.train([4]), job.backward(5)  # The same at the end of a run.
    job.skip() if HOST == 0 else job.optimizer.step()
    job.compression.meet()
    assert_equal_on_all_ranks(job.weights())
    assert job.compression.stats().meetings == 3


@each_front_end
def test_a_host_that_is_not_finite_takes_the_others_weights_and_goes_on(front_end):
    job, wanted = Job(front_end, exact(2)), ByHand()
    job.backward(0, factor=np.nan if RANK == 0 else 1), job.optimizer.step()
    wanted.train(range(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        close(job.train([1]), wanted.meet(without=0))
    assert sum("were not finite" in str(each.message) for each in caught) == (RANK == 0)
    before = job.weights()
    assert 0 < abs(flat(job.train([2])) - flat(before)).max() < 0.1
    shared = job.train([3])
    job.backward(4, factor=np.inf), job.optimizer.step()
    assert_identical(job.train([5]), shared)
    assert "went back" in str(job.compression.stats())


@main_front_ends
@pytest.mark.parametrize("before_update", [False, True])
def test_weights_that_were_loaded_are_not_coded(front_end, before_update):
    job = Job(front_end, hc.OneBit(local_steps=3, outer_momentum=0.5), optimizer=sgd)
    job.train(range(4))
    job.optimizer.param_groups[0]["lr"] = 1e-9
    if before_update:
        job.backward(4)
    for weight in job.network.parameters():
        local(weight).fill_(0.25)
    if before_update:
        job.optimizer.step()
    close([got := flat(job.train(range(4 + before_update, 9)))], [np.full_like(got, 0.25)])
    assert "uncompressed" in str(job.compression.stats())


@main_front_ends
def test_only_a_layer_that_was_reset_is_sent_exactly(front_end):
    job = Job(front_end, hc.OneBit(local_steps=4), optimizer=sgd)
    job.train(range(6))
    local(job.network.head.weight).fill_(0.25)
    job.optimizer.param_groups[0]["lr"], earlier = 1e-9, job.compression.stats()
    close(job.train(range(6, 8))[4:5], [np.full((1, 131), 0.25)])
    assert job.compression.stats(since=earlier).wire_bytes < 8000


@main_front_ends
def test_a_meeting_shares_what_has_changed_since_the_last_and_keeps_what_was_loaded(front_end):
    job = Job(front_end, hc.OneBit(local_steps=9, outer_momentum=0.5), optimizer=sgd)
    job.train(range(2)), job.backward(2), job.skip(), job.compression.meet()
    if HOST == 0:
        job.optimizer.step()
    job.compression.meet()
    assert_equal_on_all_ranks(job.weights())
    local(job.network.first.bias).add_(1e-3)
    loaded = job.weights()
    job.compression.meet()
    assert_identical(job.weights(), loaded)


@pytest.mark.parametrize("front_end", [each for each in FRONT_ENDS if each in (ddp, horovod)])
def test_a_new_wrapper_or_optimizer_ends_the_last_ones_round(front_end):
    first = Job(front_end, compression := hc.OneBit(local_steps=3))
    first.train([0])
    second = Job(front_end, compression, first.network)
    second.backward(1), second.skip()
    assert_equal_on_all_ranks(second.weights())
    second.optimizer.step()
    ended = second.train([2, 3])
    compression.meet()
    assert_identical(second.weights(), ended)
    assert compression.stats().meetings == 2


@only_ddp
def test_a_meeting_waits_for_an_optimizer_that_steps_only_now_and_then():
    job = Job(ddp, hc.OneBit(local_steps=4), optimizer=lambda weights: sgd([next(weights)]))
    rare = sgd(list(job.network.parameters())[1:])
    for step in range(4):
        job.train([step])
        if step % 2:
            rare.step()
    assert_equal_on_all_ranks(job.weights())


@main_front_ends
def test_hosts_that_begin_with_other_weights_are_averaged_exactly(front_end):
    job = Job(front_end, hc.OneBit(local_steps=1), optimizer=functools.partial(sgd, lr=0))
    before = flat(job.weights())
    for weight in job.network.parameters():
        local(weight).add_(HOST)
    close([flat(job.train([0]))], [before + np.mean(HOSTS)])


@main_front_ends
def test_frozen_weights_keep_their_bits_and_thawed_ones_are_shared(front_end):
    job = Job(front_end, hc.OneBit(local_steps=2, outer_momentum=0.5))
    frozen = job.train(range(2))[:2]
    job.network.first.requires_grad_(False)
    assert_identical(job.train(range(2, 4))[:2], frozen)
    job.network.first.requires_grad_(True)
    assert_equal_on_all_ranks(got := job.train(range(4, 6)))
    assert abs(got[0] - frozen[0]).max() > 1e-3 and "uncompressed" not in str(
        job.compression.stats()
    )


@main_front_ends
def test_a_warm_up_meets_exactly_after_each_step(front_end):
    job, wanted = Job(front_end, hc.OneBit(local_steps=3, warmup_steps=2)), ByHand()
    for step in range(2):
        wanted.train([step])
        close(job.train([step]), wanted.meet())
    job.train(range(2, 5))
    assert job.compression.stats().meetings == 3


@each_front_end
def test_a_resume_goes_on_from_the_shared_weights_and_the_outer_state(front_end, tmp_path):
    def new():
        plain = functools.partial(torch.optim.SGD, lr=0.05)
        return Job(front_end, hc.OneBit(local_steps=2, outer_momentum=0.5), optimizer=plain)

    path, straight, resumed = everyones(tmp_path)[0] / "state", new(), new()
    straight.train(range(3))
    hc.save(straight.compression, path)
    assert_equal_on_all_ranks(straight.weights())
    hc.load(resumed.compression, path)
    for ours, theirs in zip(resumed.network.parameters(), straight.network.parameters()):
        local(ours).copy_(local(theirs))
    assert_identical(resumed.train(range(3, 7)), straight.train(range(3, 7)))
    with pytest.raises(ValueError, match="saved with local_steps=2"):
        hc.OneBit().load_state_dict(straight.compression.state_dict())


def test_state_that_only_some_ranks_have_taken_back_is_refused():
    job = Job(FRONT_ENDS[-1], hc.OneBit(local_steps=1))
    job.train([0])
    state = job.compression.state_dict()
    job.train([1])
    if HOST == 0:
        job.compression.load_state_dict(state)
    with pytest.raises(ValueError, match="disagree on the compressor's state"):
        job.train([2, 3])  # The first of these meetings is exact, and uses no state.


@only_ddp
def test_the_outer_momentum_passes_to_other_hosts_and_another_front_end(tmp_path):
    plain = functools.partial(torch.optim.SGD, lr=0.05)
    first = Job(FRONT_ENDS[0], exact(2, outer_momentum=0.9), optimizer=plain)
    wanted = ByHand(optimizer=plain, momentum=0.9)
    first.train(range(2)), wanted.train(range(2)), wanted.meet()
    hc.save(first.compression, path := everyones(tmp_path)[0] / "state")
    network = Network()
    for weight, values in zip(network.parameters(), first.weights()):
        weight.data.copy_(torch.from_numpy(values))
    second = Job(ddp, exact(1, outer_momentum=0.9, hierarchical=False), network, plain)
    hc.load(second.compression, path)
    wanted.train([2])  # After one step of plain SGD, the division into hosts makes no difference.
    close(second.train([2]), wanted.meet())


@main_front_ends
def test_a_meeting_that_only_some_ranks_ask_for_is_refused_on_all(front_end):
    job = Job(front_end, exact(3))
    job.train(range(2))
    if HOST == 1:
        job.backward(2), job.skip()
    with pytest.raises(RuntimeError, match=r"after step 2, and rank . after step 3"):
        job.compression.meet()


@main_front_ends
def test_ranks_that_differ_in_the_option_are_told(front_end):
    with pytest.raises(ValueError, match="disagree on the option local_steps"):
        Job(front_end, hc.OneBit(local_steps=RANK)).train([0])


@only_ddp
def test_an_overflow_under_several_optimizers_and_ddps_buffers():
    def make_network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(48, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))

    model, compression = DistributedDataParallel(make_network()), hc.OneBit(local_steps=2)
    attach(compression, model)
    optimizers = [local_world.adam(layer.parameters()) for layer in model.module]
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        model.zero_grad()
        overflows = RANK == 0 and step == 1
        scaler.scale(loss(model, step) * (np.inf if overflows else 1)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if step in (3, 5):
            assert_equal_on_all_ranks([value.numpy() for value in model.state_dict().values()])
    assert (scaler.get_scale() == 2**15) == (HOST == 0) and compression.stats().meetings == 3
    assert copy.deepcopy(model).module[1].num_batches_tracked == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_keep_their_dtype_and_layout(dtype):
    def make_network():
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (3, 4, 4)), nn.Conv2d(3, 5, 4), nn.Flatten(), nn.Linear(5, 1)
        network = nn.Sequential(*layers).to(dtype=dtype, memory_format=torch.channels_last)
        network.register_forward_pre_hook(lambda _, given: given[0].to(dtype))
        return network

    front_end = horovod if horovod in FRONT_ENDS else ddp
    job, wanted = Job(front_end, exact(2), make_network(), sgd), ByHand(make_network(), sgd)
    wanted.train(range(2))
    assert_close(got := job.train(range(2)), wanted.meet(), max(torch.finfo(dtype).eps, 1e-6))
    assert_equal_on_all_ranks(got)
    weight = job.network[1].weight
    assert weight.dtype == dtype and weight.is_contiguous(memory_format=torch.channels_last)


@only_ddp
def test_an_update_by_hand_is_shared_in_the_next_backward_pass():
    job, wanted = Job(ddp, exact(2)), ByHand(optimizer=functools.partial(torch.optim.SGD, lr=0.05))
    for step in range(2):
        job.backward(step)
        for weight in (weight for weight in job.model.parameters() if weight.grad is not None):
            weight.data -= 0.05 * weight.grad
    job.backward(2), wanted.train(range(2))
    close(job.weights(), wanted.meet())


@only_ddp
def test_what_would_undo_or_miss_the_meetings_is_refused():
    def masters(weights):
        return sgd([weight.detach().double().requires_grad_() for weight in weights])

    def zero(weights):
        return ZeroRedundancyOptimizer(list(weights), torch.optim.SGD, lr=0.1)

    for optimizer, message in ((masters, "master copies"), (zero, "one host's ranks")):
        with pytest.raises(ValueError, match=message):
            Job(ddp, exact(), optimizer=optimizer).train([0])
    model = DistributedDataParallel(Network())
    with pytest.raises(ValueError, match="LBFGS"):
        attach(exact(), model, torch.optim.LBFGS(model.parameters()))
    job = Job(ddp, exact())
    with pytest.raises(ValueError, match="leave DDP's join"), job.model.join():
        job.train([0])
    dist.barrier()


@only_ddp
def test_a_model_gets_its_whole_group_back_if_a_script_has_its_own_hook():
    def gradients(compression):
        model = DistributedDataParallel(Network(), find_unused_parameters=True)
        if compression:
            compression._runtime.provisional = True
            attach(compression, model)
            assert replace_provisional(model, None, allreduce_hook)
        loss(model, 0, spare=HOST == 1).backward()
        return [weight.grad.numpy() for weight in model.parameters()]

    close(gradients(exact()), gradients(None))


@only_horovod
def test_horovods_join_passes_on_all_ranks_and_is_refused_on_one():
    job = Job(horovod, exact(1))
    job.train([0])
    local_world.hvd.join()
    assert_equal_on_all_ranks(job.train([1]))
    if RANK != 0 and HOST == 0:
        with pytest.raises(RuntimeError, match=r"called hvd\.join"):
            job.train([2])
        job.optimizer._hvd_compress._announce_join = bool  # Its host has been told already.
    local_world.hvd.join()


@only_horovod
def test_horovods_sum_clipping_closures_and_sparse_gradients():
    def make_network():
        torch.manual_seed(0)
        network = nn.Sequential(nn.EmbeddingBag(9, 1, sparse=True))
        network.register_forward_pre_hook(lambda _, given: (given[0][:, :2].abs() * 2).long())
        return network

    plain = functools.partial(torch.optim.SGD, lr=0.05)
    job = Job(horovod, exact(3), make_network(), plain, op=local_world.hvd.Sum)
    wanted = ByHand(make_network(), functools.partial(plain, lr=0.05 * SIZE))
    job.backward(0), job.optimizer.synchronize(), job.optimizer.step()
    assert job.network[0].weight.grad.is_sparse
    job.optimizer.step(functools.partial(job.backward, 1))
    job.backward(2), job.optimizer.synchronize()
    with job.optimizer.skip_synchronize():
        job.optimizer.step()
    wanted.train(range(3))
    close(job.weights(), wanted.meet())
