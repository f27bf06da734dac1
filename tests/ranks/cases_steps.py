"""Loops under Horovod's optimizer that leave the tidy path, and the state that they keep."""

import gc
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

import hvd_compress as hc
from hvd_compress.torch.horovod import overlap
from hvd_compress.torch.horovod.speculation import Speculation
from tests.support import make

from .cases_ddp import either
from .cases_torch import assert_close, assert_follows, dense, distribute, loss, network, train
from .world import RANK, SIZE, hvd

SMALL_BUCKETS = {"bucket_bytes": 2048}


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for the CPU")
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", ["onebit", "powersgd"])
def test_pytorchs_own_pattern_for_a_grad_scaler(name, unscale):
    model, twin, scaler = network(), network(), torch.amp.GradScaler("cpu", 1024, growth_interval=2)
    optimizer = distribute(model, make(name, loss_scale=scaler, **SMALL_BUCKETS))
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_close(model, train(twin, distribute(twin, make(name, **SMALL_BUCKETS)), range(5)))


@pytest.mark.parametrize("first", [0, 2], ids=["from the start", "later"])
def test_an_edit_on_one_rank_that_no_version_counts_takes_effect(first):
    model, compression = network(), make("quantize-8", **SMALL_BUCKETS)
    optimizer = distribute(model, compression)
    for step in range(5):
        optimizer.zero_grad()
        loss(model, step).backward()
        for weight in model.parameters() if RANK == 1 and step >= first else ():
            weight.grad.numpy()[...] = 0
        optimizer.step()
    assert_follows(model, dense(range(5), lambda step: [0] if step >= first else [0, 1]))
    assert compression.stats().steps == 5


def test_a_loop_that_always_clips_first_is_served_late_and_loses_no_residual():
    def run(in_a_copy):
        model, compression = network(), make("onebit", **SMALL_BUCKETS)
        optimizer = distribute(model, compression)
        for step in range(4):
            source = network() if in_a_copy else model
            source.load_state_dict(model.state_dict())
            optimizer.zero_grad()
            loss(source, step).backward()
            nn.utils.clip_grad_norm_(source.parameters(), 0.1)
            for weight, theirs in zip(model.parameters(), source.parameters()):
                weight.grad = theirs.grad
            optimizer.step()
        return model, str(compression.stats())

    (model, stats), (twin, _) = run(False), run(True)
    assert_close(model, twin)
    assert "the exchange waits for step()" in stats


def test_gradients_that_are_views_of_one_buffer_keep_the_overlap():
    model, twin, compression = network(), network(), make("onebit", **SMALL_BUCKETS)
    sizes = [weight.numel() for weight in model.parameters()]
    buffer, optimizer = torch.zeros(sum(sizes)), distribute(model, compression)
    for weight, view in zip(model.parameters(), buffer.split(sizes)):
        weight.grad = view.view_as(weight)
    for step in range(4):
        buffer.zero_()
        loss(model, step).backward()
        optimizer.step()
    assert_close(model, train(twin, distribute(twin, make("onebit", **SMALL_BUCKETS)), range(4)))
    assert "the exchange waits" not in str(compression.stats())


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("order", [1, -1], ids=["as listed", "in reverse"])
def test_hooks_send_each_bucket_with_its_last_gradient_and_rest_between(order, passes, monkeypatch):
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(12)))
    compression, encoded, handed = hc.OneBit(bucket_bytes=4 * 4 * 32 * 32, min_bytes=0), [], []
    optimizer, add = (
        distribute(layers, compression, backward_passes_per_step=passes),
        Speculation.add,
    )

    def noted(speculation, indices, gradients):
        add(speculation, indices, gradients)
        handed.append(len(indices))
        encoded.append(len(speculation.work.attempt.encoded))

    monkeypatch.setattr(Speculation, "add", noted)
    for _ in range(2):  # The first step sends nothing early.
        optimizer.zero_grad()
        for _ in range(passes):
            layers[::order](torch.ones(2, 32)).sum().backward()
        optimizer.step()
    assert (handed, encoded) == ([1, 3, 4, 4], [0, 1, 2, 3])


@pytest.mark.parametrize(
    "waiting, early_steps",
    [((), []), ((1,), []), ((0, 1), [3, 4, 5, 6, 10, 11])],
    ids=["fast link", "slow rank", "slow link"],
)
def test_a_large_model_is_sent_early_only_on_a_slow_link(waiting, early_steps, monkeypatch):
    twin = network()
    train(twin, distribute(twin, make("onebit", **SMALL_BUCKETS)), range(12))
    monkeypatch.setattr(overlap, "_CACHED_VALUES", 1000)
    monkeypatch.setattr(overlap, "_EARLY_STEPS", 3)
    monkeypatch.setattr(overlap, "_waited_long", lambda work: RANK in waiting)
    model, compression, early = network(), make("onebit", **SMALL_BUCKETS), []
    optimizer = distribute(model, compression)
    for step in range(12):
        optimizer.zero_grad()
        loss(model, step).backward()
        early += [step] * len(compression._runtime.open_work)
        optimizer.step()
    assert early == early_steps
    assert_close(model, twin)


def test_a_rank_that_runs_out_of_memory_in_backward_counts_as_zeros():
    def fail(gradient):
        if (step, RANK) == (2, 1):
            raise MemoryError

    model = network()
    optimizer = distribute(model, make("quantize-8", **SMALL_BUCKETS))
    model[0].weight.register_hook(fail)
    for step in range(5):
        try:
            loss(model, step).backward()
        except MemoryError:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    assert_follows(model, dense(range(5), lambda step: [0] if step == 2 else [0, 1]))


def test_ctrl_c_while_a_rank_waits_comes_after_the_whole_step():
    model = network()
    optimizer = distribute(model, make("quantize-8", **SMALL_BUCKETS))
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    loss(model, 2).backward()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
        hvd.allreduce(torch.ones(1), name="interrupted")

    if RANK == 0:
        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        thread.join()
    else:
        hvd.allreduce(torch.ones(1), name="interrupted")
        optimizer.step()
    signal.signal(signal.SIGINT, before)
    assert_follows(train(model, optimizer, [3]), dense(range(4)))


@pytest.mark.parametrize("front_end", ["horovod", "ddp"])
def test_a_weight_rests_only_if_it_is_frozen_on_all_ranks(front_end):
    def frozen(step, rank):
        return step in ((2, 3, 4), (4, 5))[rank]

    model, twin = network(), network()
    compression = make("none", momentum=0.5, weight_decay=0.1)
    wrapped, optimizer = either(front_end, model, compression, find_unused_parameters=True)
    plain = torch.optim.SGD(twin.parameters(), 0.1, 0.5, weight_decay=0.1, nesterov=True)
    for step in range(7):
        model[0].bias.requires_grad = not frozen(step, RANK)
        train(wrapped, optimizer, [step])
        plain.zero_grad()
        for rank in range(SIZE):
            twin[0].bias.requires_grad = not frozen(step, rank)
            (loss(twin, step, rank) / SIZE).backward()
        plain.step()
    assert_close(model, twin, 1e-6)


def test_a_replaced_compressor_has_no_say_over_the_next_optimizer():
    model, twin = network(), network()
    older = [distribute(each, make("onebit", momentum=0.9)) for each in (model, twin)]
    train(model, older[0], range(2))
    twin.load_state_dict(model.state_dict())
    for each in (model, twin):
        train(each, distribute(each, make("onebit"), torch.optim.AdamW(each.parameters())), [2, 3])
    assert_close(model, twin)


def test_an_inner_optimizer_on_local_gradients_is_left_alone():
    def run(**options):
        model = network()
        inner, outer = (
            torch.optim.AdamW(model.parameters()),
            distribute(model, make("onebit", **options)),
        )
        for step in range(3):
            train(model, inner, [step])
            outer.step()
        return model

    assert_close(run(), run(adam_correction=False))
    assert run(momentum=0.9)[0].weight.isfinite().all()


def wrapped(model, name):
    outer = nn.Module()
    outer.add_module(name, model)
    return outer


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module"])
def test_names_are_the_users_own_under_any_wrapper(wrapper, tmp_path):
    def start(model, named):
        compression = make("onebit", exclude="0.*")
        return compression, distribute(named, compression)

    model, twin = network(), network()
    first, straight = start(model, wrapped(model, wrapper))
    train(model, straight, range(2))
    assert first.stats().tensors["0.weight"].method == "exact: excluded"
    hc.save(first, tmp_path / "state")
    twin.load_state_dict(model.state_dict())
    second, resumed = start(twin, twin)
    hc.load(second, tmp_path / "state")
    assert_close(train(twin, resumed, range(2, 4)), train(model, straight, range(2, 4)))


@pytest.mark.parametrize("trains", [False, True], ids=["frozen later", "thawed later"])
def test_a_job_loads_its_own_checkpoint_whatever_was_frozen_since(trains, tmp_path):
    def start():
        model, compression = network(), make("onebit")
        model[0].requires_grad_(not trains)
        return model, compression, distribute(model, compression)

    model, compression, optimizer = start()
    train(model, optimizer, range(2))
    model[0].requires_grad_(trains)
    train(model, optimizer, range(2, 4))
    hc.save(compression, tmp_path / "state")
    twin, loaded, resumed = start()
    twin.load_state_dict(model.state_dict())
    hc.load(loaded, tmp_path / "state")
    twin[0].requires_grad_(trains)
    assert_close(train(twin, resumed, range(4, 6)), train(model, optimizer, range(4, 6)))


def test_state_goes_when_its_weights_do():
    compression = make("onebit")
    for _ in range(4):
        model = network()
        train(model, distribute(model, compression), range(2))
        del model
        gc.collect()
    assert len(compression.state_dict()["tensors"]) == 6


def test_a_further_tensor_costs_a_step_at_most_four_python_calls():
    def calls(count):
        weights, total = nn.ParameterList(torch.zeros(600) for _ in range(count)), 0

        def note(frame, event, argument):
            nonlocal total
            ours = "/hvd_compress/" in frame.f_code.co_filename
            total += ours and event == "call" and frame.f_code.co_name not in waiting

        optimizer = distribute(weights, make("onebit"))
        for step in range(3):
            optimizer.zero_grad()
            sys.setprofile(note if step == 2 else None)
            sum(weights).sum().backward()
            optimizer.step()
            sys.setprofile(None)
        return total

    waiting = {"poll", "wait", "idle", "done", "_talking", "in_flight", "<listcomp>"}
    assert calls(1100) - calls(100) <= 4 * 1000


@pytest.mark.parametrize("how", ["add a group", "extend a group"])
def test_weights_that_join_the_optimizer_after_backward_are_averaged(how):
    def run(model, optimizer, loss):
        for step in range(5):
            model.zero_grad()
            loss(model, step).backward()
            if step == 3 and how == "add a group":
                optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.1})
            elif step == 3:
                optimizer.param_groups[0]["params"].extend(model[0].parameters())
            optimizer.step()
        return model

    model, twin = network(), network()
    own, plain = (torch.optim.SGD(m[2:].parameters(), 0.1) for m in (model, twin))
    run(model, distribute(model, make("quantize-8", **SMALL_BUCKETS), own), loss)
    assert_follows(model, run(twin, plain, lambda m, s: (loss(m, s, 0) + loss(m, s, 1)) / 2))


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for the CPU")
def test_gradients_set_by_hand_are_exchanged_once_under_a_scaler():
    model, twin, scaler = network(), network(), torch.amp.GradScaler("cpu", 1024)
    optimizer = distribute(model, make("onebit"))
    for step in range(4):
        weights = list(model.parameters())
        for weight, g in zip(
            weights, torch.autograd.grad(scaler.scale(loss(model, step)), weights)
        ):
            weight.grad = g
        scaler.unscale_(optimizer)
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    assert_close(model, train(twin, distribute(twin, make("onebit")), range(4)), 1e-6)


def test_momentum_never_counts_twice_in_means_that_were_copied():
    model = network()
    optimizer = distribute(model, make("onebit", momentum=0.9))
    loss(model, 0).backward()
    optimizer.synchronize()
    for weight in model.parameters():
        weight.grad = weight.grad.clamp(-1, 1)
    with pytest.raises(ValueError, match="would count twice"):
        optimizer.step()
    assert_close(model, network())


@pytest.mark.parametrize("idle", [1, 2], ids=["in mid-run", "at the end"])
def test_a_rank_may_lack_a_micro_batch_that_the_others_synchronize(idle):
    def ranks(step):
        return [0] if step == idle else [0, 1]

    def mean(model, step):
        later = sum(loss(model, 10 + step, rank) for rank in ranks(step))
        return (loss(model, step, 0) + loss(model, step, 1) + later) / 2

    model, twin = network(), network()
    optimizer = distribute(model, make("quantize-8", **SMALL_BUCKETS))
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.synchronize()
        if RANK in ranks(step):
            loss(model, 10 + step).backward()
        optimizer.synchronize()
        optimizer.step()
    assert_follows(model, train(twin, torch.optim.SGD(twin.parameters(), 0.1), range(3), mean))


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for the CPU")
def test_a_scaler_finds_the_optimizer_within_a_wrapper():
    class Wrapper:
        def __init__(self, inner):
            self.param_groups, self.step = inner.param_groups, inner.step

    model, twin, scaler = network(), network(), torch.amp.GradScaler("cpu", 1024)
    optimizer = distribute(model, make("onebit", loss_scale=scaler, weight_decay=0.1))
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss(model, step)).backward()
        scaler.step(Wrapper(optimizer))
        scaler.update()
    train(twin, distribute(twin, make("onebit", weight_decay=0.1)), range(4))
    assert_close(model, twin, 1e-6)


def test_a_compiled_step_trains_as_a_plain_one():
    model, twin = network(), network()
    optimizer = distribute(model, make("onebit"))
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step).backward()
        update()
    assert_close(model, train(twin, distribute(twin, make("onebit")), range(3)))


def two_models(compression, steps=(0, 0)):
    models = network(), network()
    for model, count in zip(models, steps):
        train(model, distribute(model, compression), range(count))
    return models


@pytest.mark.parametrize("early", [False, True], ids=["load after wrapping", "load before"])
def test_version_1_state_of_a_compiled_and_a_plain_model_reaches_each(early):
    first, second = make("onebit"), make("onebit")
    models = two_models(first, (2, 3))
    state = {**first.state_dict(), "version": 1}
    state["tensors"] = {
        key.removesuffix("#2") if "#" in key else f"_orig_mod.{key}": tensor
        for key, tensor in state["tensors"].items()
    }
    if early:
        second.load_state_dict(state)
    models += two_models(second)
    if not early:
        second.load_state_dict(state)
    tensors = second.state_dict()["tensors"]
    assert len(tensors) == len(state["tensors"])
    assert (tensors["0.weight"]["step"], tensors["0.weight#2"]["step"]) == (2, 3)


def test_the_state_of_a_compressors_second_model_loads_as_a_new_jobs_first():
    first, second, model = make("onebit"), make("onebit"), network()
    models = two_models(first, (2, 3))
    state = first.state_dict()
    state["tensors"] = {key: tensor for key, tensor in state["tensors"].items() if "#" in key}
    optimizer = distribute(model, second)
    second.load_state_dict(state)
    assert second.state_dict()["tensors"]["0.weight"]["step"] == 3
    del models, optimizer


def test_a_model_may_be_frozen_before_each_step_though_one_ranks_gradients_are_zero():
    model = network()
    optimizer = distribute(model, make("quantize-8", **SMALL_BUCKETS))
    for step in range(4):
        optimizer.zero_grad()
        model.requires_grad_()
        (loss(model, step) * (RANK == 0 or step != 2)).backward()
        model.requires_grad_(False)
        optimizer.step()
    assert_follows(model, dense(range(4), lambda step: [0] if step == 2 else [0, 1]))


@pytest.mark.ranks(2, 3)
def test_a_rank_with_no_backward_pass_learns_which_weights_were_frozen_after_it():
    def run(model, optimizer, backward):
        for step in range(6):
            optimizer.zero_grad()
            model.requires_grad_()
            model[0].requires_grad_(step < 3)
            backward(model, step)
            model.requires_grad_(False)
            optimizer.step()
        return model

    def busy(step):
        return range(SIZE) if step in (0, 5) else range(1, SIZE)

    def own(model, step):
        if RANK in busy(step):
            loss(model, step).backward()

    def everyones(model, step):
        (sum(loss(model, step, rank) for rank in busy(step)) / SIZE).backward()

    model, plain = network(), network()
    run(model, distribute(model, make("quantize-8", **SMALL_BUCKETS)), own)
    assert_follows(model, run(plain, torch.optim.SGD(plain.parameters(), 0.1), everyones))
