"""What is particular to DistributedDataParallel."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach, ddp_hook
from tests.support import MAIN, make, relative_error

from .cases_torch import assert_close, assert_follows, dense, distribute, loss, network, train
from .routes_torch import start_distributed
from .world import RANK


def hooked(model, compression, **options):
    start_distributed()
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.005, **options)
    if compression:
        wrapped.register_comm_hook(*ddp_hook(compression, wrapped))
    return wrapped, torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("name", MAIN)
def test_the_hook_trains_as_horovod_does_across_the_bucket_rebuild(name, view):
    model = train(*hooked(network(), make(name), gradient_as_bucket_view=view), range(4))
    twin = network()
    assert_close(model, train(twin, distribute(twin, make(name)), range(4)))


def test_a_checkpoint_moves_from_horovod_to_ddp(tmp_path):
    model, first, second = network(), make("onebit"), make("onebit")
    optimizer = distribute(model, first)
    train(model, optimizer, range(3))
    hc.save(first, tmp_path / "state")
    twin = network()
    twin.load_state_dict(model.state_dict())
    resumed = hooked(twin, second)
    hc.load(second, tmp_path / "state")
    assert_close(train(*resumed, range(3, 6)), train(model, optimizer, range(3, 6)))


@pytest.mark.parametrize("view", [False, True])
def test_channels_last_gradients_are_coded_in_their_logical_order(view):
    def run(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(8, 16, 3).to(memory_format=layout)
        x = torch.randn(4, 8, 3, 3, generator=torch.Generator().manual_seed(RANK))
        wrapped = hooked(model, make("powersgd"), gradient_as_bucket_view=view)
        return train(*wrapped, range(3), lambda model, step: model(x).square().mean())

    assert_close(run(torch.channels_last), run(torch.contiguous_format), 1e-5)


def test_no_sync_accumulates_locally():
    compression = make("quantize-8")
    model, optimizer = hooked(network(), compression)
    with model.no_sync():
        (loss(model, 0) / 4).backward()
    (3 * loss(model, 0) / 4).backward()
    optimizer.step()
    assert compression.stats().steps == 1
    assert_follows(model, dense([0]))


@pytest.mark.parametrize("view", [False, True])
def test_accumulating_without_no_sync_codes_each_pass_once(view):
    model, optimizer = hooked(network(), make("onebit"), gradient_as_bucket_view=view)
    twin, _ = hooked(network(), make("onebit"))
    for step in range(3):
        optimizer.zero_grad()
        sums = [0] * 6
        for part in range(3):
            for each in (model, twin):
                loss(each, 3 * step + part).backward()
            sums = [total + weight.grad for total, weight in zip(sums, twin.parameters())]
            twin.zero_grad()
            for weight in twin.parameters():
                weight.detach().mul_(1)  # A write marks the means as applied.
        for total, weight in zip(sums, model.parameters()):
            assert relative_error(weight.grad, total) < 0.05
        optimizer.step()
        twin.load_state_dict(model.state_dict())


def test_accumulating_without_no_sync_is_refused_with_momentum():
    model, _ = hooked(network(), make("onebit", momentum=0.9))
    loss(model, 0).backward()
    with pytest.raises(Exception, match="Accumulate under DDP's no_sync"):
        loss(model, 1).backward()


def test_a_hooked_model_can_be_copied_and_saved_whole():
    model, optimizer = hooked(network(), make("quantize-8"))
    train(model, optimizer, range(2))
    torch.save(model, file := io.BytesIO())
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        train(other, torch.optim.SGD(other.parameters(), 0.1), [2])
        assert_follows(other, dense(range(3)))
    assert_follows(train(model, optimizer, [2]), dense(range(3)))


def test_weights_that_ddp_ignores_keep_their_own_gradients():
    def run(compression):
        model = network()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight"])
        return train(*hooked(model, compression), range(3))

    assert_close(run(make("none")), run(None), 1e-6)


def test_a_backward_pass_inside_autocast_is_coded_in_float32(monkeypatch):
    monkeypatch.setenv("HVD_COMPRESS_BACKEND", "torch")

    def run(inside):
        model, _ = hooked(network(), make("powersgd"))
        given = [
            torch.randn(w.shape, generator=torch.manual_seed(RANK)) for w in model.parameters()
        ]
        value = 0 * loss(model, 0) + sum((w * g).sum() for w, g in zip(model.parameters(), given))
        with torch.autocast("cpu", torch.bfloat16, enabled=inside):
            value.backward()
        return model.module[2].weight.grad

    assert run(True).equal(run(False))


def test_static_graph_with_several_buckets_in_its_first_pass():
    def large():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(20, 600), nn.Linear(600, 600), nn.Linear(600, 3))

    assert_close(
        train(*hooked(large(), make("onebit"), static_graph=True), range(4)),
        train(*hooked(large(), make("onebit")), range(4)),
    )


def test_uneven_inputs_under_join():
    model, optimizer = hooked(network(), make("quantize-8", exchange="sharded"))
    with model.join():
        train(model, optimizer, range(2 + 2 * RANK))
    assert_follows(model, dense(range(4), lambda step: [0, 1] if step < 2 else [1]))


def test_sparse_gradients_bypass_the_codec():
    def run(compression):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 1))
        rows = torch.tensor([1, 1, 2 + RANK])
        return train(*hooked(model, compression), range(3), lambda model, _: model(rows).sum())

    compression = make("none")
    assert_close(run(compression), run(None), 1e-6)
    assert "bypassed" in compression.stats().tensors["0.weight"].method


@pytest.mark.parametrize("front_end", ["ddp", "horovod"])
def test_momentum_and_decay_reach_sparse_gradients(front_end):
    def embedded(sparse):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(6, 4, sparse=sparse), nn.Linear(4, 1))

    def loss(model, step, rank=RANK):
        return model(torch.tensor([1, 1, 2 + rank + step])).square().sum()

    model, twin = embedded(True), embedded(False)
    train(*either(front_end, model, make("none", momentum=0.5, weight_decay=0.1)), range(3), loss)
    plain = torch.optim.SGD(twin.parameters(), 0.1, 0.5, weight_decay=0.1, nesterov=True)
    train(twin, plain, range(3), lambda m, step: (loss(m, step, 0) + loss(m, step, 1)) / 2)
    assert model[0].weight.grad.is_sparse
    assert_close(model, twin, 1e-5)


@pytest.mark.parametrize("given", [False, True])
def test_two_optimizers_train_as_one_with_two_groups(given):
    def run(split):
        model, _ = hooked(network(), None)
        groups = [
            {"params": list(part.parameters())} for part in (model.module[:2], model.module[2:])
        ]
        optimizers = [torch.optim.AdamW(each) for each in (zip(groups) if split else [groups])]
        attach(make("onebit"), model, optimizers if given or not split else None)
        for step in range(4):
            model.zero_grad()
            loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model

    assert_close(run(True), run(False))


def test_corrected_feedback_reads_the_rate_of_zero_redundancy_and_not_of_its_inner_optimizer():
    def run(make_optimizer):
        model, _ = hooked(network(), None)
        attach(make("topk", ef="corrected"), model, optimizer := make_optimizer(model.parameters()))
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.1 if step % 2 else 0.01
            train(model, optimizer, [step])
        return model

    sharded = run(lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=1))
    assert_close(sharded, run(lambda weights: torch.optim.SGD(weights, 1)))


def test_stats_count_the_broadcast_of_zero_redundancy_on_both_sides():
    def run(make_optimizer):
        model, _ = hooked(network(), None)
        optimizer = make_optimizer(model.parameters())
        attach(compression := make("onebit"), model, optimizer)
        train(model, optimizer, range(3))
        return compression.stats()

    sharded = run(lambda weights: ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.1))
    plain = run(lambda weights: torch.optim.SGD(weights, 0.1))
    # A broadcast of each rank's part is half of an allreduce.
    more = sharded.dense_bytes - plain.dense_bytes, sharded.wire_bytes - plain.wire_bytes
    assert more == pytest.approx((plain.dense_bytes / 2,) * 2, abs=2)
    assert "ZeroRedundancyOptimizer broadcasts" in str(sharded) and "Zero" not in str(plain)


def test_dense_gradients_are_not_taken_to_hide_behind_the_forward_pass(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("hvd_compress.stats.ledger.perf_counter", lambda: now[0])
    model, optimizer = hooked(network(), compression := make("onebit"))
    model.register_forward_hook(lambda *_: now.insert(0, now[0] + 1))
    train(model, optimizer, range(2))
    assert (now[0], compression.stats()._span_seconds) == (2, 0)


def test_momentum_with_decay_is_refused_on_all_ranks_once_one_has_joined():
    model, optimizer = hooked(network(), make("none", momentum=0.5, weight_decay=0.1))
    with pytest.raises(Exception, match="a rank has joined"), model.join():
        train(model, optimizer, range(2 + RANK))


def test_collectives_inside_the_backward_pass():
    model = network()
    model[2].weight.register_hook(lambda gradient: dist.all_reduce(torch.ones(3)))
    compression = make("quantize-8", exchange="sharded", bucket_bytes=2048)
    assert_follows(train(*hooked(model, compression), range(4)), dense(range(4)))


def test_power_sgd_follows_pytorchs_own_hook_from_the_same_factor():
    torch.manual_seed(0)
    layer, compression = nn.Linear(90, 60, bias=False), hc.PowerSGD(4, min_bytes=0, warmup_steps=2)
    ours, _ = hooked(copy.deepcopy(layer), compression)
    theirs, _ = hooked(layer, None)
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
    theirs.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    generator = torch.Generator().manual_seed(RANK)
    for step in range(8):
        x, y = (torch.randn(32, size, generator=generator) for size in (90, 60))
        for model in (ours, theirs):
            model.zero_grad()
            (model(x) * y).sum().backward()
        if step == 2:  # Each has drawn a random factor of its own, so take over their state.
            own = compression.state_dict()
            own["tensors"]["weight"]["arrays"].update(
                factor=state.q_memory_dict[0].view(90, 4).T.flatten().numpy(),
                residual=state.error_dict[0].numpy(),
            )
            compression.load_state_dict(own)
        else:
            assert relative_error(ours.module.weight.grad, theirs.module.weight.grad) < 1e-4


def test_wrong_arguments():
    with pytest.raises(TypeError, match="must be a DistributedDataParallel"):
        ddp_hook(hc.OneBit(), network())
    with pytest.raises(ValueError, match="pass it optimizer="):
        hooked(network(), hc.OneBit(ef="corrected"))
    model, _ = hooked(network(), None)
    model.module[0].requires_grad_(False)
    with pytest.raises(ValueError, match="requires_grad has changed"):
        ddp_hook(hc.OneBit(), model)


@pytest.mark.skipif(torch.__version__ < "2.3", reason="DDP has no Python reducer yet")
def test_the_python_reducer_is_refused():
    setting = torch._dynamo.config.patch(optimize_ddp="python_reducer")
    with setting, pytest.raises(ValueError, match="python_reducer"):
        hooked(network(), hc.OneBit())


def either(front_end, model, compression, **options):
    if front_end == "ddp":
        return hooked(model, compression, **options)
    return model, distribute(model, compression)


def add_to_means(front_end, compression, between):
    """Train with two passes a step, and call `between` while the gradients hold the first means."""
    model = network()
    wrapped, optimizer = either(front_end, model, compression)
    for step in range(3):
        optimizer.zero_grad()
        loss(wrapped, step).backward()
        if front_end == "horovod":
            optimizer.synchronize()
        between(model, optimizer, step)
        loss(wrapped, 10 + step).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("front_end", ["ddp", "horovod"])
def test_means_that_one_rank_has_changed_are_averaged_again_with_what_is_added(front_end):
    def change(model, optimizer, step):
        model[0].bias.grad += 0.1 * RANK

    got = add_to_means(front_end, make("quantize-8"), change)
    assert_follows(got, add_to_means("ddp", None, change))


@pytest.mark.parametrize("front_end", ["ddp", "horovod"])
def test_autograd_grad_on_one_rank_before_the_update_changes_nothing(front_end):
    model, twin = network(), network()
    wrapped, optimizer = either(front_end, model, make("onebit", momentum=0.9))
    for step in range(4):
        optimizer.zero_grad()
        loss(wrapped, step).backward()
        if front_end == "horovod":
            optimizer.synchronize()
        if RANK == 0:
            torch.autograd.grad(loss(model, 9), list(model.parameters()))
        optimizer.step()
    assert_close(model, train(twin, distribute(twin, make("onebit", momentum=0.9)), range(4)))


def test_the_hook_takes_an_optimizer_that_only_wraps_another():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.param_groups, self.step = inner.param_groups, inner.step
            self.zero_grad = inner.zero_grad

    model, twin = network(), network()
    wrapped, inner = hooked(model, None)
    wrapped.register_comm_hook(*ddp_hook(make("onebit"), wrapped, optimizer := Wrapper(inner)))
    train(wrapped, optimizer, range(3))
    assert_close(model, train(twin, distribute(twin, make("onebit")), range(3)))


@pytest.mark.parametrize("name", ["quantize-8", "powersgd"])
@pytest.mark.parametrize("front_end", ["ddp", "horovod"])
def test_one_rank_may_drop_the_means_that_the_others_add_to(front_end, name):
    def drop(model, optimizer, step):
        if (step, RANK) == (1, 1):
            optimizer.zero_grad()

    options = {"rank": 64} if name == "powersgd" else {}
    got = add_to_means(front_end, make(name, **options), drop)
    assert_follows(got, add_to_means("ddp", None, drop))


@pytest.mark.parametrize("skipped", [2, 3], ids=["in mid-run", "at the end"])
def test_a_step_may_be_skipped_while_a_rank_has_joined(skipped):
    def run(compression):
        model, optimizer = hooked(network(), compression)
        with model.join():
            for step in range(2 + 2 * RANK):
                optimizer.zero_grad()
                loss(model, step).backward()
                if step != skipped:
                    optimizer.step()
        return train(model, optimizer, range(4, 6))

    assert_follows(run(make("quantize-8", exchange="sharded")), run(None))


def test_a_step_that_only_one_rank_has_applied_is_refused_on_all():
    model, optimizer = hooked(network(), make("quantize-8"))
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    loss(model, 2).backward()
    if RANK == 0:
        optimizer.step()
    with pytest.raises(Exception, match="take or skip each step on all ranks"):
        train(model, optimizer, [3])
