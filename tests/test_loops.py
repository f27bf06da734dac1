"""What follows a training loop, with no launch: the peer is an echo of this rank."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.exchange import Outcome, StepContext
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.torch import average
from hvd_compress.torch.work import TensorWork
from tests.echo import Model
from tests.exchange.job import SHAPES, Job, mean_of
from tests.support import assert_same_bits, make, normal


class Wrapper:
    def __init__(self, inner):
        self.param_groups, self.step = inner.param_groups, inner.step


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


OPTIMIZERS = {
    "one": lambda weights: [torch.optim.SGD(weights, 0.1)],
    "a rate of zero": lambda weights: [torch.optim.SGD(weights, 0.0)],
    "one for each weight": lambda weights: [torch.optim.SGD([w], 0.1) for w in weights],
    "in a wrapper": lambda weights: [Wrapper(torch.optim.SGD(weights, 0.1))],
    "a subclass": lambda weights: [Subclass(weights, 0.1)],
}


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_of_any_optimizer_commits_at_once(kind, given):
    model = Model(given=OPTIMIZERS[kind] if given else lambda weights: [])
    optimizers = model.given or OPTIMIZERS[kind](model.weights)
    for _ in range(3):
        model.train(*optimizers)
        assert not model.undecided
    assert model.state()["step"] == 3


def test_another_models_optimizer_counts_only_if_it_was_given():
    def masters(weights):
        return [torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)]

    stranger, given = Model(), Model(given=masters)
    stranger.train(*given.given)
    assert stranger.undecided
    given.train(*given.given)
    assert stranger.undecided and not given.undecided


@pytest.mark.parametrize("keep_tensors", [False, True])
@pytest.mark.parametrize("asked_by", ["state_dict", "the next pass"])
@pytest.mark.parametrize("habit", ["by hand", "dropped", "looked at"])
def test_without_an_optimizers_step_the_weights_tell(habit, asked_by, keep_tensors):
    model = Model(make("none", momentum=0.5))
    optimizer = torch.optim.SGD(model.weights, 0.1)
    model.train(optimizer)
    model.backward()
    if habit == "looked at":
        torch.autograd.grad(model.loss(), model.weights)
        assert model.undecided
    if habit != "dropped":
        for weight in model.weights:
            weight.data -= weight.grad
    model.zero_grad(keep_tensors)
    if asked_by == "the next pass":
        model.train(optimizer)
    batches = [1, *[2] * (habit != "dropped"), *[model.batches] * (asked_by == "the next pass")]
    wanted = sum(normal(2048, batch) / 2**age for age, batch in enumerate(batches[::-1]))
    assert model.state()["step"] == len(batches)
    np.testing.assert_allclose(model.state()["arrays"]["momentum"], wanted, atol=1e-6)


def test_a_loop_that_has_never_updated_drops_nothing():
    (model := Model()).train(steps=3)
    assert model.state()["step"] == 3


def test_only_what_was_added_to_the_means_is_coded():
    adding, apart, total = Model(), Model(), 0
    for _ in range(3):
        adding.backward()
        apart.backward()
        total = total + apart.weights[0].grad
        apart.zero_grad()
    np.testing.assert_allclose(adding.weights[0].grad, total, atol=1e-5)


def test_adding_to_the_means_is_refused_with_momentum():
    (model := Model(make("onebit", momentum=0.5))).backward()
    with pytest.raises(ValueError, match="would count twice"):
        model.backward()
    assert model.state()["step"] == 1


def test_each_weight_follows_the_rate_of_the_optimizer_that_stepped_it_last():
    def two(weights):
        return [torch.optim.SGD([w], rate) for w, rate in zip(weights, (0.5, 0.25))]

    model = Model(make("onebit", ef="corrected"), two)
    model.train(*model.given)
    assert [model.state(name)["unit"] for name in "ab"] == [0.5, 0.25]
    first = weakref.ref(model.given.pop(0))
    model.train(torch.optim.SGD(model.weights[1:], 2.0), steps=2)
    gc.collect()
    assert first() is None
    assert [model.state(name)["unit"] for name in "ab"] == [0.5, 2]


def test_an_optimizer_that_does_not_suit_is_refused_before_its_first_update():
    model = Model(make("onebit", momentum=0.9))
    with pytest.raises(ValueError, match="applied twice"):
        model.train(torch.optim.SGD(model.weights, 0.1, momentum=0.9))
    assert not model.weights[0].any()


@pytest.mark.parametrize("how", ["given", "found", "two", "in a wrapper", "a new one"])
def test_adam_is_corrected_once_a_step_however_it_comes(how):
    def moment(how, **options):
        def adams(weights):
            return [
                torch.optim.Adam(w) for w in ([weights], [weights[:1], weights[1:]])[how == "two"]
            ]

        model = Model(make("onebit", **options), adams if how == "given" else lambda weights: [])
        model.train(
            torch.optim.SGD(model.weights, 0.1)
            if how == "a new one"
            else Subclass(model.weights, 0)
        )
        optimizers = model.given or adams(model.weights)
        model.train(*map(Wrapper, optimizers) if how == "in a wrapper" else optimizers, steps=3)
        return optimizers[-1].state[model.weights[1]]["exp_avg_sq"]

    assert_same_bits(got := moment(how), moment("given"))
    assert 1.3 < moment(how, adam_correction=False).mean() / got.mean() < 1.8


def test_an_optimizer_that_steps_on_other_gradients_is_left_alone():
    model = Model(make("onebit", momentum=0.9))
    model.train(torch.optim.SGD(model.weights, 0.1))
    local = torch.optim.Adam(model.weights)
    local.step(lambda: model.loss().backward())
    model.loss().backward()
    local.step()
    assert local not in model.loop.optimizers


@pytest.mark.parametrize(
    ("setting", "refused"),
    [
        *(({"betas": b}, True) for b in (0.9, torch.tensor([0.9, 0.99]))),
        *(({"momentum": m}, bool(m)) for m in ((0.9, 0.5), (), None)),
        *(({key: value}, False) for key, value in (("momentum", "auto"), ("weight_decay", abs))),
    ],
)
def test_settings_of_any_type_are_read_where_they_are_numbers(setting, refused):
    class Odd(torch.optim.Optimizer):
        def step(self):
            pass

    model = Model(make("onebit", momentum=0.9))
    with pytest.raises(ValueError, match="applied twice") if refused else contextlib.nullcontext():
        model.train(Odd(model.weights, setting))
    assert model.undecided == refused


def test_the_rate_of_a_wrapper_counts_though_its_inner_optimizer_lags():
    def wrapped(weights):
        (outer := Wrapper(torch.optim.SGD(weights, 1))).param_groups = [
            {"params": weights, "lr": 3}
        ]
        return [outer]

    model = Model(make("onebit", ef="corrected"), wrapped)
    model.train(*model.given, steps=2)
    assert model.state()["unit"] == 3


@pytest.mark.parametrize(
    "kernels", [None, TorchKernels(torch.device("cpu"))], ids=["host", "torch"]
)
def test_ranks_that_freeze_different_tensors_lose_no_residual(kernels):
    job = Job(lambda: make("onebit"), world=World(2, ordered=True), kernels=kernels)

    def run(rank):
        sent = 0
        for step in range(4):
            tensors = list(map(torch.tensor, job.draw(step)[rank].values()))
            context = StepContext(frozen=[1] * (step % 2 == rank) + [2])
            (work := TensorWork(job.cluster.exchanges[rank], context)).add(range(4), tensors)
            assert work.wait() is Outcome.FINITE and work.exchange.frozen.resting == [2]
            work.attempt.commit()
            sent += tensors[0].numpy()
        return sent

    wanted = sum(mean_of(job.draw(step)) for step in range(4))
    np.testing.assert_allclose(job.cluster.world.each(run)[0] + job.pending(), wanted, atol=1e-5)


@pytest.mark.parametrize("steps", [False, True])
def test_a_compressor_that_is_kept_lets_its_model_go(steps):
    model = Model()
    model.train(*[torch.optim.SGD(model.weights, 0.1)] * steps)
    compression, weight = model.compression, weakref.ref(model.weights[0])
    del model
    gc.collect()
    assert weight() is None and compression.stats().steps == 1
    assert compression.state_dict()["tensors"]["a"]["step"] == 1


@pytest.mark.parametrize("ordered", [False, True], ids=["named", "ordered"])
@pytest.mark.parametrize("difference", ["frozen", "accumulated", "dropped", "all"])
def test_ranks_try_again_until_they_agree_and_then_have_the_dense_mean(difference, ordered):
    # Only under decay or momentum do frozen tensors cause another try, and decay forbids adding.
    options = {"weight_decay": 0.1} if difference == "frozen" else {}
    job = Job(lambda: make("none", **options), 3, world=World(3, ordered))

    def run(rank):
        def differs(kind):
            return rank == 1 and difference in (kind, "all")

        for step in range(2):
            tensors = list(map(torch.tensor, job.draw(step)[rank].values()))
            held = {0: torch.full(SHAPES["matrix"], 1.0 + differs("accumulated"))}
            held = held if step and not options else {}
            context = StepContext(frozen=[1] * (step and differs("frozen")))
            (work := TensorWork(job.cluster.exchanges[rank], context, held)).add(range(4), tensors)
            assert work.wait() is Outcome.FINITE and not work.exchange.frozen.resting
            dropped = differs("dropped") and not step
            work.attempt.abort() if dropped else work.attempt.commit(tentative=True)
        return tensors[0]

    for mean, compression in zip(job.cluster.world.each(run), job.compressors):
        np.testing.assert_allclose(mean, mean_of(job.draw(1)), atol=1e-6)
        assert compression.state_dict()["tensors"]["matrix"]["step"] == 2


def test_adding_on_one_rank_what_another_has_applied_is_refused_on_both():
    job = Job(lambda: make("none"))

    def run(rank):
        exchange, tensors = job.cluster.exchanges[rank], job.draw(0)[rank].values()
        (work := TensorWork(exchange, StepContext())).add(
            range(4), own := list(map(torch.tensor, tensors))
        )
        work.wait()
        work.attempt.commit(tentative=rank == 1)
        (work := TensorWork(exchange, StepContext(), {0: own[0].clone()} if rank else {})).add(
            range(4), own
        )
        with pytest.raises(ValueError, match="take or skip each step on all ranks"):
            work.wait()

    job.cluster.world.each(run)


def test_average_says_what_to_start_if_there_are_no_ranks():
    with pytest.raises(RuntimeError, match=r"call torch\.distributed\.init_process_group"):
        average(hc.OneBit(), {"w": torch.ones(3)})
