"""Adaptive optimizers take dense training's steps on noisy means. The peer is an echo."""

import copy
import functools

import pytest
import torch
from torch import optim

from hvd_compress.policies import noise
from hvd_compress.state import TensorSpec
from tests.echo import Model
from tests.support import assert_same_bits, make

#: The root of the noise inflation of rotated signs that are gathered.
GAIN = 1.31


class Subclass(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Lamb(optim.Adam):
    pass


class Copying(optim.Optimizer):
    """Like ZeroRedundancyOptimizer, it lends its settings to another optimizer."""

    def __init__(self, weights, lr):
        self.inner = optim.Adam(weights, lr)
        super().__init__(weights, self.inner.defaults)

    def step(self, closure=None):
        self.inner.param_groups[0].update(self.param_groups[0])
        self.inner.step(closure)
        self.param_groups[0].update(self.inner.param_groups[0])


ADAPTIVE = {
    "Adam with L2": functools.partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, weight_decay=0.5),
    "a tensor for a rate": lambda weights, lr: optim.Adam(weights, torch.tensor(lr)),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=20),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, eps=1),
    "Adamax": optim.Adamax,
    "Adafactor": optim.Adafactor,
    "a subclass": Subclass,
    "a wrapper": Copying,
}


def trained(kind, steps=40, closure=False, **options):
    """How far the weights have gone, on a gradient of which a fifth is the same in each step."""
    model = Model(make("onebit", **options))
    drawn, model.loss = model.loss, lambda gain: drawn() - sum(w.sum() for w in model.weights) / 5
    optimizer = kind(model.weights, lr=0.01)
    for _ in range(steps):
        model.zero_grad()
        if not closure:
            model.backward()
        optimizer.step(model.backward if closure else None)
    return float(model.weights[0].detach().mean())


@pytest.mark.parametrize("name", ADAPTIVE)
def test_the_weights_go_as_far_as_in_dense_training(name):
    kind = ADAPTIVE[name]
    dense = trained(kind, exclude="*")
    assert trained(kind) == pytest.approx(dense, rel=0.06)
    assert trained(kind, closure=True) == trained(kind)
    assert trained(kind, adam_correction=False) < 0.95 * dense


def test_a_moment_from_exact_steps_goes_on_as_it_was():
    assert trained(optim.Adam, warmup_steps=30) == pytest.approx(
        trained(optim.Adam, exclude="*"), rel=0.06
    )


@pytest.mark.parametrize("kind", [optim.SGD, optim.Rprop, Lamb])
def test_other_optimizers_are_left_alone(kind):
    assert trained(kind, 3) == trained(kind, 3, adam_correction=False)


def seen_in_a_step(model, optimizer):
    seen = []
    handle = optimizer.register_step_pre_hook(
        lambda o, *_: seen.extend(g["lr"] for g in o.param_groups)
    )
    model.train(optimizer)
    handle.remove()
    return seen


def test_each_group_gets_the_gain_of_its_own_weights():
    model = Model(make("onebit", exclude="b"))
    apart = optim.Adam([{"params": [weight]} for weight in model.weights], 1.0)
    assert seen_in_a_step(model, apart) == [GAIN, 1]
    assert seen_in_a_step(model, optim.Adam(model.weights, 1.0)) == [
        pytest.approx(1.155, abs=0.006)
    ]
    muon = optim.Adam([{"params": model.weights, "use_muon": True}], 1.0)
    assert seen_in_a_step(model, muon) == [1]
    prodigy = optim.Adam([{"params": model.weights, "d": 1e-6, "k": 0}], 1.0)
    assert seen_in_a_step(model, prodigy) == [1]
    assert "keep dense training's learning rate" in str(model.compression.stats())


def test_with_copies_in_other_shards_only_what_all_treat_alike_counts():
    specs = [TensorSpec("large", (8,), whole_size=20_000), TensorSpec("small", (8,), whole_size=90)]
    norm = TensorSpec("norm", (8,), copied=True)
    assert noise.gain_weights(specs, chooses=True).tolist() == [20_000, 90]
    assert noise.gain_weights([*specs, norm], chooses=False).tolist() == [20_000, 0, 0]
    assert not noise.gain_weights([*specs, norm], chooses=True).any()


def test_a_step_leaves_the_settings_and_the_gradients_as_it_found_them():
    model = Model()
    optimizer = optim.AdamW(model.weights, 0.1, weight_decay=0.3)
    settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
    model.backward()
    before = model.weights[0].grad.clone()
    optimizer.step()
    assert optimizer.state_dict()["param_groups"] == settings
    torch.testing.assert_close(model.weights[0].grad, before, rtol=3e-7, atol=0)


@pytest.mark.parametrize("retried", [False, True])
def test_a_step_that_fails_leaves_no_gain_behind(retried):
    def run(fails):
        model = Model()
        optimizer = optim.Adam(model.weights, 0.1)
        model.backward()
        if fails:
            handle = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                optimizer.step()
            handle.remove()
            assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.1
        if retried:
            optimizer.step()
        model.zero_grad()
        model.backward()
        assert optimizer.param_groups[0]["lr"] == 0.1
        optimizer.step()
        return float(optimizer.state[model.weights[0]]["exp_avg_sq"].mean())

    assert run(True) == pytest.approx(run(False), rel=0 if retried else 0.2)


def test_clipping_within_the_step_sees_the_same_norm_as_before_it():
    model, norms = Model(), []

    def clip(*arguments):
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.weights, 1e9)))

    (optimizer := optim.Adam(model.weights)).register_step_pre_hook(clip)
    model.backward()
    clip()
    optimizer.step()
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


def test_an_optimizer_that_lowers_its_own_rate_does_not_keep_the_gain():
    model = Model()
    optimizer = optim.Adam(model.weights, 1.0)
    optimizer.register_step_post_hook(
        lambda o, *_: o.param_groups[0].update(lr=o.param_groups[0]["lr"] / 2)
    )
    model.train(optimizer, steps=3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1 / 8)


def test_an_optimizer_of_another_model_is_left_alone():
    def stranger(model):
        weight = torch.ones(3, requires_grad=True)
        weight.grad = torch.ones(3)
        model and model.backward()
        optim.Adam([weight]).step()
        return weight.detach()

    assert_same_bits(stranger(Model()), stranger(None))
