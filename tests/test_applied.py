"""Only what a loop applies counts, and nothing else is lost. These need no launch."""

import gc
import math

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hvd_compress as hc
from examples.custom_codec import Ternary
from tests.echo import Model
from tests.support import MAIN, assert_same_bits, make, normal

# The weights are vectors, which PowerSGD factors only in a batch.
CODECS = [*MAIN[1:-1], "onebit-plain", "powersgd-batched", "ternary"]


def job(name, kind=torch.optim.SGD, **options):
    own = name == "ternary"
    model = Model(hc.Compressor(Ternary(), min_bytes=0) if own else make(name, **options))
    return model, kind(model.weights, 0.125)


def values(tensors):
    return torch.cat(list(tensors)).detach().numpy().copy()


def gradients(model):
    return values(weight.grad for weight in model.weights)


def clip_by_hand(weights, limit):
    norm = torch.cat([weight.grad for weight in weights]).norm()
    for weight in weights:
        weight.grad.data *= min(1, limit / norm)


@pytest.mark.parametrize("how", ["no step", "a step", "a step on zeros", "in a closure", "inf"])
@pytest.mark.parametrize("name", CODECS)
def test_a_dropped_batch_leaves_no_trace(name, how):
    def train(drops):
        model, optimizer = job(name, ef=True, momentum=0.5)

        def drop():
            model.backward(math.inf if how == "inf" else 1e4)
            model.zero_grad(keep_tensors=how == "a step on zeros")
            model.batches -= 1

        for _ in range(3):
            model.train(optimizer)
            if drops:
                optimizer.step(drop) if how == "in a closure" else drop()
                optimizer.step() if "a step" in how else None
        model.train(optimizer)
        return values(model.weights)

    assert_same_bits(train(True), train(False))


@pytest.mark.parametrize(("name", "copies"), [("onebit", False), ("topk", True)])
def test_a_large_model_copies_noise_only_once_its_loop_has_dropped(name, copies, monkeypatch):
    monkeypatch.setattr("hvd_compress.state.arenas._FEW_VALUES", 0)
    model, optimizer = job(name)
    for kept in (copies, True):
        model.train(optimizer)
        before = model.state()["arrays"]["residual"]
        model.train()
        assert_same_bits(model.state()["arrays"]["residual"], before * kept + 0.0)
        model.compression.load_state_dict(model.compression.state_dict())


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd-batched"])
def test_a_save_before_the_update_neither_counts_the_means_nor_drops_them(name, applied, tmp_path):
    def train(saves):
        model, optimizer = job(name, momentum=0.5)
        model.train(optimizer)
        before = model.state()
        model.backward()
        if saves:
            hc.save(model.compression, tmp_path / "state")
            hc.load(fresh := make(name, momentum=0.5), tmp_path / "state")
            np.testing.assert_equal(model.state(), before)
            stored = fresh.state_dict()["tensors"]["a"]["arrays"]["residual"]
            assert_same_bits(2 * stored, before["arrays"]["residual"])  # It is one of two ranks'.
        optimizer.step() if applied else None
        model.zero_grad()
        model.train(optimizer)
        return values(model.weights)

    assert_same_bits(train(True), train(False))


def test_of_two_optimizers_only_the_one_that_steps_counts():
    model = Model(make("topk"), lambda weights: [torch.optim.SGD([w], 1.0) for w in weights])
    model.train(*model.given)
    before = [model.state(name)["arrays"]["residual"] for name in "ab"]
    model.train(model.given[0])
    after = [model.state(name)["arrays"]["residual"] for name in "ab"]
    assert [np.array_equal(*pair) for pair in zip(before, after)] == [False, True]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("name", ["onebit", "topk"])
def test_a_sum_of_the_loops_own_counts_beside_a_pass_that_it_drops(name, by_hand):
    def pending():
        return model.state()["arrays"]["residual"]

    model, optimizer = job(name)
    model.train(optimizer)
    for step in range(4):
        if step == 1:
            start, wanted = model.weights[0].detach().numpy().copy(), pending()
        totals = 0
        for counts in (False, True, True, True):
            model.backward(1 if counts else 100)
            totals += torch.stack([weight.grad for weight in model.weights]) * counts
            model.zero_grad()
            if step and counts:
                wanted += normal(2048, model.batches)
        for weight, total in zip(model.weights, totals):
            if by_hand:
                weight.data -= total / 8
            else:
                weight.grad = total
        optimizer.step() if not by_hand else None
        model.zero_grad()
    applied = 8 * (start - model.weights[0].detach().numpy())
    np.testing.assert_allclose(applied + pending(), wanted, atol=1e-3)


def test_a_sum_of_the_loops_own_is_refused_with_momentum():
    model, optimizer = job("onebit", momentum=0.5)
    model.train(optimizer)
    model.backward()
    first = [weight.grad for weight in model.weights]
    model.zero_grad()
    model.backward()
    for weight, gradient in zip(model.weights, first):
        weight.grad += gradient
    with pytest.raises(ValueError, match="would count twice"):
        optimizer.step()


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_, clip_by_hand])
@pytest.mark.parametrize("name", CODECS)
def test_a_clipped_burst_is_not_replayed(name, clip, first):
    def norms(gain):
        model, optimizer = job(name, ef=True)
        for step in range(first + 25):
            model.backward(gain if first <= step < first + 3 else 1)
            yield np.linalg.norm(gradients(model))
            clip(model.weights, 3 if clip is clip_grad_value_ else 200)
            optimizer.step()
            model.zero_grad()

    assert max(list(norms(1e4))[first + 4 :]) < 4 * max(norms(1))


@pytest.mark.parametrize("divisor", [1, 8, 1000])
@pytest.mark.parametrize("name", ["onebit", "topk", "randomk"])
def test_a_large_gradient_that_is_not_clipped_loses_nothing(name, divisor):
    (model, optimizer), wanted = job(name), 0
    for gain in (1000, 1, 1, 0, 1, 10_000, 0.01, 1):
        model.backward(gain)
        wanted += gain * normal(2048, model.batches)
        for weight in model.weights:
            weight.grad /= divisor
        optimizer.step()
        model.zero_grad()
    applied, state = -8 * divisor * model.weights[0].detach().numpy(), model.state()
    np.testing.assert_allclose(
        applied + state["unit"] * state["arrays"]["residual"], wanted, atol=0.05
    )


@pytest.mark.parametrize("name", ["onebit", "sketch", "topk", "randomk"])
def test_the_norm_that_is_logged_is_that_of_the_exact_mean(name):
    late = name.endswith("k")
    model, optimizer = job(name, **{"k": 0.25} if late else {})
    for _ in range(40):
        model.train(optimizer)
        model.batches -= late  # Their means are long where gradients stay alike.
    model.backward()
    exact = np.linalg.norm(normal(2048, model.batches)) * 2**0.5
    assert np.linalg.norm(gradients(model)) > 1.25 * exact
    total = torch.nn.utils.get_total_norm([weight.grad for weight in model.weights])
    assert clip_grad_norm_(model.weights, 1.0) == total == pytest.approx(exact, rel=0.08)
    assert clip_grad_norm_(model.weights, 9.0) == pytest.approx(1, rel=1e-3)
    assert clip_grad_norm_(model.weights, 9.0, math.inf) == abs(gradients(model)).max()


@pytest.mark.parametrize("name", ["onebit", "sketch", "topk"])
def test_a_clip_of_the_loops_own_takes_the_same_steps_once_it_is_known(name):
    def last_update(clip):
        model, optimizer = job(name)
        for step in range(8):
            model.backward(1 + step % 2)
            clip(model.weights, 1.0)
            optimizer.step()
            update = gradients(model)
            model.zero_grad()
        return update

    np.testing.assert_allclose(last_update(clip_by_hand), last_update(clip_grad_norm_), rtol=1e-3)


@pytest.mark.parametrize("fault", [math.inf, math.nan])
@pytest.mark.parametrize("name", CODECS)
def test_clipping_by_value_mends_an_infinity_but_no_nan(name, fault):
    model, optimizer = job(name)
    model.weights[0].register_hook(lambda g: g.index_fill(0, torch.tensor(700), fault))
    model.backward()
    assert not np.isfinite(gradients(model)).all()
    clip_grad_value_(model.weights, 1.0)
    optimizer.step()
    assert np.isfinite(values(model.weights)).all() == (fault == math.inf)


@pytest.mark.parametrize("back_end", ["host", "device"])
@pytest.mark.parametrize("with_state", [False, True])
def test_residuals_do_not_outlast_a_restore_of_the_weights(with_state, back_end, monkeypatch):
    model, optimizer = job("topk")
    monkeypatch.setattr(model.loop.exchange.kernels, "place", back_end)
    model.train(optimizer, steps=2)
    saved, state = values(model.weights), model.compression.state_dict()
    model.train(optimizer, steps=3)
    with torch.no_grad():
        for weight, before in zip(model.weights, np.split(saved, 2)):
            weight.copy_(torch.from_numpy(before))
    if with_state:
        model.compression.load_state_dict(state)
    model.backward()
    wanted = normal(2048, model.batches) + with_state * state["tensors"]["a"]["arrays"]["residual"]
    optimizer.step()
    got = model.weights[0].grad.numpy() + model.state()["arrays"]["residual"]
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("compression", "optimizer", "named"),
    [
        (lambda: hc.OneBit(), torch.optim.LBFGS, "LBFGS"),
        (lambda: hc.RandomK(0.25), torch.optim.Adam, r"RandomK\(0.25\)"),
        (lambda: hc.RandomK(9), lambda w: torch.optim.SGD(w, momentum=0.9), r"RandomK\(9\)"),
        (lambda: hc.OneBit(rotate=False), lambda w: torch.optim.SGD(w, momentum=0.9), "rotate"),
        (lambda: hc.TopK(0.01), torch.optim.AdamW, r"TopK\(0.01\)"),
    ],
)
def test_a_pair_that_would_not_train_is_refused_before_any_update(compression, optimizer, named):
    with pytest.raises(ValueError, match=named):
        Model(compression(), lambda weights: [optimizer(weights)])
    model = Model(compression())
    with pytest.raises(ValueError, match=named):
        optimizer(model.weights).step(lambda: model.backward() or 0.0)
    assert not values(model.weights).any()


@pytest.mark.parametrize(
    ("options", "steps", "said"),
    [({}, 0, "No backward pass"), ({"exclude": "*"}, 1, "exact: excluded"), ({}, 1, "")],
)
@pytest.mark.filterwarnings("ignore:onebit saves far less")
def test_a_run_that_has_compressed_nothing_says_so(options, steps, said, caplog):
    gc.collect()
    caplog.clear()
    model, optimizer = job("onebit", **options)
    model.compression._runtime.expect_compression()
    model.train(optimizer, steps=steps)
    del model
    gc.collect()
    assert said in caplog.text and ("has compressed nothing" in caplog.text) == bool(said)


@pytest.mark.parametrize("name", ["onebit", "topk", "powersgd-batched"])
@pytest.mark.parametrize("bad", range(3))
def test_a_spike_that_is_left_out_of_the_loops_own_sum_is_not_replayed(name, bad):
    (model, optimizer), norms = job(name), []
    for step in range(9):
        totals = 0
        for part in range(3):
            model.backward(1000 if (step, part) == (6, bad) else 1)
            if (step, part) != (6, bad):
                totals += torch.stack([weight.grad for weight in model.weights])
            model.zero_grad()
        for weight, total in zip(model.weights, totals):
            weight.grad = total
        norms.append(totals.norm())
        optimizer.step()
        model.zero_grad()
    assert max(norms[6:]) < 2 * max(norms[:6])


@pytest.mark.parametrize("by_hand", [False, True])
def test_weights_that_are_perturbed_and_put_back_are_no_restore(by_hand):
    (model, optimizer), sent = job("topk"), 0
    for _ in range(3):
        saved = [weight.detach().clone() for weight in model.weights]
        for shift in (0, 0.5, 0, 0.25, 0):
            for weight, before in zip(model.weights, saved):
                weight.data.copy_(before + shift)
            model.backward()
        sent += gradients(model)[:2048]
        for weight in model.weights if by_hand else ():
            weight.data -= weight.grad.sign()
        optimizer.step() if not by_hand else None
        model.zero_grad()
    wanted = sum(normal(2048, batch + 1) for batch in range(model.batches))
    np.testing.assert_allclose(sent + model.state()["arrays"]["residual"], wanted, atol=1e-3)


def test_a_spike_whose_step_is_rolled_back_is_not_replayed():
    model, optimizer = job("onebit")
    model.train(optimizer, steps=2)
    saved = [weight.detach().clone() for weight in model.weights]
    model.backward(1e4)
    optimizer.step()
    model.zero_grad()
    for weight, before in zip(model.weights, saved):
        weight.data.copy_(before)
    model.backward()
    assert np.linalg.norm(gradients(model)) < 100


@pytest.mark.parametrize("given", [False, True])
def test_a_clip_on_master_weights_is_followed(given):
    masters = [torch.full((2048,), value).double().requires_grad_() for value in (1.0, 2.0)]
    optimizer = torch.optim.Adam(masters)
    model = Model(make("sketch"), lambda weights: [optimizer] * given)
    for gain in (1, 1e4, 1, 1):
        for weight, master in zip(model.weights, masters):
            weight.data.copy_(master)
        model.backward(gain)
        norm = np.linalg.norm(gradients(model))
        for weight, master in zip(model.weights, masters):
            master.grad, weight.grad = weight.grad.double(), None
        clip_grad_norm_(masters, 500)
        optimizer.step()
    assert norm < 500


def test_clipping_by_value_is_not_taken_for_a_clip_by_norm():
    model, optimizer = job("sketch")
    for step in range(8):
        model.backward(1 + step % 2)
        clip_grad_value_(model.weights, 1e-4)
        optimizer.step()
        assert abs(gradients(model)).max() <= 1e-4
        model.zero_grad()


def test_other_uses_of_what_is_patched_are_as_before():
    def closure():
        return 3.0

    class Curious(torch.optim.SGD):
        def step(self, closure):
            return closure.tag, closure()

    (_model, _), other = job("onebit"), torch.ones(4, requires_grad=True)
    closure.tag, other.grad = "own", torch.ones(4)
    assert Curious([other]).step(closure) == ("own", 3)
    clip = torch.compile(lambda: clip_grad_norm_([other], 1.0), fullgraph=True, backend="eager")
    assert clip() == 2


def test_gradients_of_the_loops_own_have_their_plain_norm():
    model, optimizer = job("sketch")
    model.train(optimizer)
    for weight in model.weights:
        weight.grad = torch.ones(2048)
    assert clip_grad_norm_(model.weights, 1.0) == pytest.approx(64)
