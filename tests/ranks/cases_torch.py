"""PyTorch training loops under Horovod's optimizer."""

import copy
import gc
import pickle
import time
import warnings
import weakref

import pytest
import torch
from torch import nn

import hvd_compress as hc
from hvd_compress.torch import Compression
from tests.support import make

from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 3)).to(
        dtype
    )


def loss(model, step, rank=RANK):
    x = torch.randn(16, 20, generator=torch.Generator().manual_seed(100 * step + rank))
    x = x.to(next(model.parameters()).dtype)
    return (model(x).float() - x[:, :3].float()).square().mean()


def distribute(model, compression, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, **options)


def train(model, optimizer, steps, loss=loss):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
    return model


def trained(compression, steps=3):
    model = network()
    return train(model, distribute(model, compression), range(steps))


def assert_close(model, other, atol=0.0):
    for got, wanted in zip(model.parameters(), other.parameters()):
        torch.testing.assert_close(got, wanted, atol=atol, rtol=0)


def assert_ranks_agree(model):
    assert_equal_on_all_ranks(p.detach().float() for p in model.parameters())


def dense(steps, ranks=lambda step: range(SIZE), model=None):
    """What one process learns from these ranks' batches. The other ranks count as zeros."""
    model = model or network()

    def mean(model, step):
        return sum(loss(model, step, rank) for rank in ranks(step)) / SIZE

    return train(model, torch.optim.SGD(model.parameters(), 0.1), steps, mean)


def assert_follows(model, wanted):
    """The ranks agree, and have moved from `network()` as `wanted` has, within 8-bit coding."""
    assert_ranks_agree(model)
    for got, theirs, start in zip(*(m.parameters() for m in (model, wanted, network()))):
        assert (got - theirs).norm() <= 0.03 * (theirs - start).norm()


def test_a_lossless_codec_matches_stock_horovod_which_still_works():
    assert_close(trained(make("none")), trained(hvd.Compression.none), 1e-7)


def test_the_compression_class_replaces_horovods():
    assert issubclass(Compression, hvd.Compression)
    assert_close(trained(Compression.none), trained(hvd.Compression.none))
    assert_close(trained(Compression.fp16), trained(hc.FP16()))
    assert_close(trained(Compression.bf16), trained(hc.BF16()))
    assert_close(trained(Compression.topk(0.05, min_bytes=0)), trained(make("topk")))
    assert hvd.allreduce(torch.tensor(1.0 + RANK), compression=Compression.fp16) == 1.5
    assert_close(trained(pickle.loads(pickle.dumps(Compression.bf16))), trained(hc.BF16()))


def test_routes_without_names_are_refused():
    for compression in (hc.OneBit(), hc.OneBit, Compression.bf16):
        with pytest.raises(TypeError, match=r"works through hvd\.DistributedOptimizer"):
            hvd.allreduce(torch.ones(8), compression=compression)
        with pytest.raises(TypeError, match=r"works through hvd\.DistributedOptimizer"):
            hvd.grouped_allreduce([torch.ones(8)], compression=compression)
    with pytest.raises(TypeError, match=r"write OneBit\(\)"):
        distribute(network(), hc.OneBit)


@pytest.mark.ranks(2, 3)
def test_unnamed_collectives_between_backward_and_step_with_one_rank_late():
    model = network()
    optimizer = distribute(model, make("quantize-8", exchange="sharded", bucket_bytes=2048))
    model[2].weight.register_hook(lambda gradient: time.sleep(0.05 * RANK))
    for step in range(4):
        optimizer.zero_grad()
        loss(model, step).backward()
        time.sleep(0.05 * (step % SIZE == RANK))
        assert hvd.allreduce(torch.tensor(float(RANK))) == (SIZE - 1) / 2
        assert hvd.allgather(torch.tensor([RANK])).tolist() == list(range(SIZE))
        optimizer.step()
    assert_follows(model, dense(range(4)))


def test_sync_batch_norm_runs_its_collectives_inside_the_backward_pass():
    class Averaged(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g * hvd.allreduce(torch.ones(())))

    model = network()
    model[1].register_forward_hook(lambda module, inputs, output: Averaged.apply(output))
    compression = make("quantize-8", exchange="sharded", bucket_bytes=2048)
    assert_follows(train(model, distribute(model, compression), range(4)), dense(range(4)))


def test_clipping_sees_the_means_and_feedback_advances_once():
    model, compression = network(), make("quantize-4")
    optimizer = distribute(model, compression)
    loss(model, 0).backward()
    optimizer.synchronize()
    assert_equal_on_all_ranks([nn.utils.clip_grad_norm_(model.parameters(), 0.01)])
    with optimizer.skip_synchronize():
        optimizer.step()
    moved = torch.cat(
        [(a - b).flatten() for a, b in zip(model.parameters(), network().parameters())]
    )
    assert moved.norm().item() == pytest.approx(0.001, rel=0.01)
    loss(model, 1).backward()
    optimizer.synchronize()
    optimizer.step()  # Horovod would exchange again here.
    assert compression.stats().steps == 2


def test_accumulation_is_one_step_on_the_summed_gradient():
    model, twin, compression = network(), network(), make("quantize-8")
    optimizer = distribute(model, compression, backward_passes_per_step=4)
    for step in range(2):
        optimizer.zero_grad()
        for part in range(4):
            loss(model, 4 * step + part).backward()
        optimizer.step()

    def summed(model, step):
        return sum(loss(model, 4 * step + part) for part in range(4))

    assert_close(model, train(twin, distribute(twin, make("quantize-8")), range(2), summed), 1e-3)
    assert compression.stats().steps == 2
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        for part in range(5):
            loss(model, part).backward()
    held = hvd.allreduce(model[2].weight.grad)
    optimizer.step()  # It takes whatever the gradients hold.
    assert (model[2].weight.grad - held).norm() < 0.03 * held.norm()


def test_a_closure_is_reduced():
    model = network()
    optimizer = distribute(model, make("onebit"))

    def closure(step):
        optimizer.zero_grad()
        loss(model, step).backward()
        return step

    assert [optimizer.step(lambda s=step: closure(s)) for step in range(3)] == [0, 1, 2]
    assert_close(model, trained(make("onebit")))


def test_a_rank_without_data_may_step_without_backward():
    model = network()
    optimizer = distribute(model, make("quantize-8"))
    for step in range(4):
        optimizer.zero_grad()
        if step % 2 != RANK:
            loss(model, step).backward()
        optimizer.step()
    assert_follows(model, dense(range(4), lambda step: [1 - step % 2]))


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for the CPU")
@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd"])
def test_autocast_with_a_grad_scaler_in_horovods_pattern(name):
    model, scaler = network(), torch.amp.GradScaler("cpu", 1024, growth_interval=3)
    compression = make(name, loss_scale=scaler, momentum=0.5)
    optimizer, scales = distribute(model, compression), []
    for step in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(model, step) * (1e9 if (step, RANK) == (2, 1) else 1)
        scaler.scale(value).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales[:7] == [1024, 1024, 512, 512, 512, 1024, 1024]
    assert compression.stats().skipped_steps == 1
    assert loss(model, 50) < 0.9 * loss(network(), 50)
    assert_ranks_agree(model)


def test_half_weights_with_float32_masters():
    """The optimizer owns the masters, whose gradients are copied in and fire no hooks."""
    halves, masters, compression = network(torch.bfloat16), network(), make("onebit")
    optimizer = distribute(masters, compression)
    for step in range(20):
        halves.zero_grad()
        (128 * loss(halves, step)).backward()
        for half, master in zip(halves.parameters(), masters.parameters()):
            master.grad = master.grad if master.grad is not None else torch.empty_like(master)
            master.grad.copy_(half.grad).div_(128)
        optimizer.step()
        halves.load_state_dict(masters.state_dict())
    assert compression.stats().steps == 20 and loss(halves, 50) < 0.5 * loss(network(), 50)
    assert_ranks_agree(halves)


def test_a_pure_bfloat16_model_trains():
    model = network(torch.bfloat16)
    train(model, distribute(model, make("onebit")), range(20))
    assert loss(model, 50) < 0.5 * loss(network(), 50)
    assert_ranks_agree(model)


def test_unusual_strides_keep_their_layout_and_get_the_plain_values():
    def run(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(8, 16, 3).to(memory_format=layout)
        optimizer = distribute(model, make("onebit"))
        given = torch.randn(16, 8, 3, 3, generator=torch.Generator().manual_seed(RANK))
        train(model, optimizer, range(2), lambda model, step: (model.weight * given).sum())
        assert model.weight.grad.is_contiguous(memory_format=layout)
        return model

    assert_close(run(torch.channels_last), run(torch.contiguous_format))


def test_several_optimizers_tied_and_frozen_weights_and_no_names():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 3))
        model[1].weight, model[0].bias.requires_grad = model[0].weight, False
        compression = make("onebit", exchange="sharded")
        optimizers = [
            hvd.DistributedOptimizer(torch.optim.SGD(p.parameters(), 0.1), compression=compression)
            for p in (model[:2], model[2])
        ]
        for step in range(4):
            model[0].bias.requires_grad = step >= 2
            model.zero_grad()
            loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        assert_ranks_agree(model)
        return {key: s["step"] for key, s in compression.state_dict()["tensors"].items()}

    assert len(keys := run()) == 5 and run() == keys


def test_a_group_added_later_is_reduced():
    model = network()
    plain = torch.optim.SGD(model[0].parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(plain, compression=make("quantize-8"))
    train(model, optimizer, range(2))
    model.zero_grad()
    optimizer.add_param_group({"params": model[2:].parameters(), "lr": 0.1})
    twin = network()
    dense(range(2), model=nn.Sequential(twin[:2], twin[2:].requires_grad_(False)))
    twin.requires_grad_()
    assert_follows(train(model, optimizer, range(2, 4)), dense(range(2, 4), model=twin))


def test_a_newer_optimizer_takes_over_and_a_dropped_one_is_freed():
    model = network()
    older = distribute(model, make("quantize-8"))
    train(model, older, range(2))
    assert_follows(train(model, distribute(model, make("fp16")), range(2, 4)), dense(range(4)))
    with pytest.raises(RuntimeError, match="a newer DistributedOptimizer"):
        older.step()
    reducer = weakref.ref(older._hvd_compress)
    del older
    gc.collect()
    assert reducer() is None


@pytest.mark.parametrize("late", [False, True], ids=["scheduler", "rate set after backward"])
def test_corrected_feedback_reads_each_groups_rate(late):
    weights = nn.ParameterList([torch.zeros(600), torch.zeros(600)])
    plain = torch.optim.SGD([{"params": [weights[0]], "lr": 1}, {"params": [weights[1]]}], 0.1)
    compression = make("topk", ef="corrected")
    optimizer = distribute(weights, compression, plain)
    factors = [1, 0.5, 0.25, 0, 3, 1, 1]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])
    given = torch.linspace(1, 2, 600)
    for step in range(6):
        optimizer.zero_grad()
        sum((w * given).sum() for w in weights).backward()
        if late and step:
            schedule.step()
        optimizer.step()
        if not late:
            schedule.step()
    for (name, weight), rate in zip(weights.named_parameters(), (1, 0.1)):
        state = compression.state_dict()["tensors"][name]
        owed = torch.tensor(state["arrays"]["residual"] * state["unit"])
        error = (owed - weight - rate * sum(factors[:6]) * given).abs().mean()
        # The step at which a late rate first shows is made again, without the first residual.
        assert error < rate * (1.5 if late else 1e-5)


def test_a_group_can_opt_out_of_weight_decay():
    weights = nn.ParameterList([torch.ones(4), torch.ones(4)])
    groups = [{"params": [weights[0]]}, {"params": [weights[1]], "compression_weight_decay": 0}]
    distribute(weights, hc.OneBit(weight_decay=0.25), torch.optim.SGD(groups, 1)).step()
    assert [w[0].item() for w in weights] == [0.75, 1]


def test_momentum_or_decay_in_both_places_is_refused():
    model = network()
    for ours, theirs in (
        ({"momentum": 0.9}, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)),
        ({"momentum": 0.9}, torch.optim.Adam(model.parameters())),
        ({"weight_decay": 0.1}, torch.optim.AdamW(model.parameters())),
    ):
        with pytest.raises(ValueError, match="applied twice"):
            distribute(model, hc.OneBit(**ours), theirs)


def test_a_poor_pair_warns_once_on_rank_0_with_the_line_to_use():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for compression in (make("topk"), make("onebit")):
            model = network()
            optimizer = distribute(model, compression, torch.optim.AdamW(model.parameters()))
            train(model, optimizer, range(2))
    advice = [str(w.message) for w in caught if "Quantize(bits=4" in str(w.message)]
    assert len(advice) == (RANK == 0)


def test_broadcasting_and_loading_the_optimizers_state():
    model = network()
    compression = make("onebit")
    optimizer = distribute(model, compression, torch.optim.Adam(model.parameters(), 1 + RANK))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.param_groups[0]["lr"] == 1 and compression.stats().steps == 0
    train(model, optimizer, range(2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twin = network()
    straight = distribute(twin, make("onebit"), torch.optim.Adam(twin.parameters(), 1))
    hvd.broadcast_optimizer_state(straight, root_rank=0)  # It counts as one of Adam's steps.
    assert_close(train(model, optimizer, range(2, 4)), train(twin, straight, range(4)))


@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients_sum_repeats_and_show_a_bypass(as_dense):
    model, compression = nn.Embedding(6, 4, sparse=True), make("fp16")
    optimizer = distribute(model, compression, sparse_as_dense=as_dense)
    for rows in ([[1, 1, 2], [2, 4]], [[], [3, 3]], [[0], [0]]):
        optimizer.zero_grad()
        if rows[RANK]:
            model(torch.tensor(rows[RANK])).sum().backward()
        optimizer.step()
        wanted = torch.bincount(torch.tensor(rows[0] + rows[1]), minlength=6) / 2
        assert model.weight.grad.to_dense()[:, 0].tolist() == wanted.tolist()
    assert ("bypassed" in compression.stats().tensors["weight"].method) != as_dense


def test_unused_rows_stay_still_under_adam():
    torch.manual_seed(0)
    model = nn.Embedding(50, 7)
    before = model.weight.detach().clone()
    adam = torch.optim.Adam(model.parameters())
    optimizer = distribute(model, make("onebit"), adam)
    train(model, optimizer, range(3), lambda model, step: model(torch.tensor(RANK)).norm())
    assert model.weight[2:].equal(before[2:]) and not model.weight[:2].equal(before[:2])


def test_complex_weights_are_refused_at_construction():
    with pytest.raises(TypeError, match="weight is complex64"):
        distribute(nn.Linear(2, 2, dtype=torch.complex64), hc.OneBit())


def test_join_after_equal_steps_works_and_with_steps_left_stops():
    model = network()
    optimizer = distribute(model, make("onebit", exchange="sharded"))
    train(model, optimizer, range(5))
    hvd.join()
    if RANK == 0:
        with pytest.raises(RuntimeError, match="same number of steps"):
            train(model, optimizer, [5])
    hvd.join()
