"""Random training loops on Horovod and DDP, each beside the plain maths of dense training."""

import contextlib
import warnings

import numpy as np
import pytest
import torch

import hvd_compress as hc
from hvd_compress.torch import ddp_hook
from tests.habits import Script
from tests.model import pending
from tests.preemptions import Preemptions
from tests.support import make, normal, seeds

from . import torch_habits
from .routes_torch import Weights, start_distributed
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SHAPES = {"first": (40, 50), "second": (1300,), "third": (30, 70), "scalar": ()}
RATE, STEPS = 0.125, 14
KINDS = (
    *("plain", "plain", "accumulate", "accumulate means", "clip", "by hand"),
    *("freeze or thaw", "reload", "idle"),
    *("drop", "drop the means", "overflow", "clip early", "edit", "replace"),
)


class Dense:
    """Nesterov SGD with decay on the exact mean, by name."""

    def __init__(self, momentum=0, weight_decay=0):
        self.weights = {n: normal(s, i).astype(float) for i, (n, s) in enumerate(SHAPES.items())}
        self._mu, self._decay, self._velocity = momentum, weight_decay, dict.fromkeys(SHAPES, 0)

    def apply(self, means, factor):
        for name, mean in means.items():
            mean = mean + self._decay * self.weights[name]
            self._velocity[name] = self._mu * self._velocity[name] + mean
            self.weights[name] -= RATE * factor * (mean + self._mu * self._velocity[name])


class Loop:
    """One rank's loop. `dense` follows it, and `owed` is what went in less what was applied."""

    def __init__(self, ddp, name, options, seed, path):
        self.rng, self.seed, self.ddp, self.path = np.random.default_rng(seed), seed, ddp, path
        self.stateful = {k: options[k] for k in ("momentum", "weight_decay") if options.get(k)}
        self.dense, self.module = Dense(**self.stateful), Weights(SHAPES)
        self.module.load_state_dict({n: torch.tensor(w) for n, w in self.dense.weights.items()})
        self.scaler = None
        if hasattr(torch.amp, "GradScaler") and self.rng.random() < 0.4:
            self.scaler = torch.amp.GradScaler("cpu", 64, growth_interval=3)
        self.compression = make(name, **options)
        self.model, self.optimizer = self.module, torch.optim.SGD(self.module.parameters(), RATE)
        if ddp:
            start_distributed()
            self.model = torch.nn.parallel.DistributedDataParallel(
                self.module, bucket_cap_mb=0.005, find_unused_parameters=True
            )
            self.model.register_comm_hook(*ddp_hook(self.compression, self.model, self.optimizer))
        else:
            named = self.module.named_parameters()
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, named, self.compression)
        self.set_to_none, self.batches = bool(self.rng.integers(2)), 0
        self.owed = dict.fromkeys(SHAPES, 0)

    def weights(self):
        return {n: w.detach().numpy().astype(float) for n, w in self.module.named_parameters()}

    def pending(self):
        state = self.compression.state_dict()
        shares = hvd.allgather_object({name: pending(state, name) for name in SHAPES})
        return {name: sum(share[name] for share in shares) for name in SHAPES}

    def step(self, kind):
        if kind == "freeze or thaw":
            weight = self.rng.choice(list(SHAPES)[1:])
            getattr(self.module, weight).requires_grad ^= True
        elif kind == "reload":
            hc.save(self.compression, self.path)
            hc.load(self.compression, self.path)
        before, everyone = self.weights(), self.compute_gradients(kind)
        factor = self.change_gradients(kind, everyone)
        if self.update(kind):
            means = {name: np.mean([own[name] for own in everyone], 0) for name in everyone[0]}
            self.dense.apply(means, factor)
            for name, weight in self.weights().items():
                self.owed[name] += means.get(name, 0) - (before[name] - weight) / RATE / factor
                assert name in means or (weight == before[name]).all(), f"{name} is frozen"
        self.module.zero_grad(self.set_to_none)

    def compute_gradients(self, kind):
        """Run the backward passes, and give each rank's sum by name, without the loss scale."""
        passes = 1 + ("accumulate" in kind) * int(self.rng.integers(1, 3))
        on_means = kind == "accumulate means" and not self.stateful
        if not self.ddp:
            self.optimizer.backward_passes_per_step = 1 if on_means else passes
        odd = int(self.rng.integers(SIZE))
        names = [name for name, w in self.module.named_parameters() if w.requires_grad]
        everyone = [dict.fromkeys(names, 0) for _ in range(SIZE)]
        for left in reversed(range(passes)):
            self.batches += 1
            batch = [
                {n: normal(SHAPES[n], self.seed, self.batches, rank, len(n)) for n in names}
                for rank in range(SIZE)
            ]
            if kind == "idle":  # DDP needs a backward pass on every rank.
                batch[odd] = {"first": batch[odd]["first"]} if self.ddp else {}
            elif kind == "overflow":
                batch[odd]["first"][3, 3] = np.inf
            for total, own in zip(everyone, batch):
                total.update(
                    {name: total[name] + own.get(name, np.zeros(SHAPES[name])) for name in names}
                )
            local = self.ddp and left and not on_means
            with self.model.no_sync() if local else contextlib.nullcontext():
                value = self.model(batch[RANK]) if batch[RANK] else torch.zeros(())
                value = self.scaler.scale(value) if self.scaler else value
                if batch[RANK]:
                    value.backward()
            if left and on_means:
                self.synchronize()
        return everyone

    def change_gradients(self, kind, everyone):
        """Scale `everyone` as each rank's own gradients are, or give the factor on the means."""
        weights = [weight for weight in self.module.parameters() if weight.grad is not None]
        if kind == "clip":
            self.synchronize()
        if kind in ("clip", "clip early"):
            limit = 20 * self.scale()
            factor = min(1, limit / float(torch.nn.utils.clip_grad_norm_(weights, limit)))
        elif kind in ("edit", "replace"):
            factor = 0.5
            for weight in weights:
                if kind == "edit":
                    weight.grad.data.mul_(factor)
                else:
                    weight.grad = weight.grad * factor
        else:
            return 1
        if self.ddp or kind == "clip":
            return factor
        for own, theirs in zip(everyone, hvd.allgather_object(factor)):
            own.update({name: theirs * gradient for name, gradient in own.items()})
        return 1

    def update(self, kind):
        """Say whether the means were applied."""
        if kind in ("drop the means", "by hand") or (kind == "overflow" and not self.scaler):
            self.synchronize()
            assert self.module.first.grad.isfinite().all() == (kind != "overflow")
            for weight in self.module.parameters() if kind == "by hand" else ():
                if weight.grad is not None:
                    weight.data -= RATE / self.scale() * weight.grad
            return kind == "by hand"
        if kind == "drop":
            self.optimizer.zero_grad()
        elif self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        return kind not in ("drop", "overflow")

    def synchronize(self):
        if not self.ddp:
            self.optimizer.synchronize()

    def scale(self):
        return self.scaler.get_scale() if self.scaler else 1


def draw(seed):
    """The options and the steps of one loop. Half of the loops have only a few habits."""
    rng = np.random.default_rng([seed, 1])
    options = {"bucket_bytes": int(rng.choice([4096, 10_000, 1 << 20]))}
    habits = KINDS if rng.integers(2) else ["plain", *rng.choice(KINDS, 3)]
    return rng, options, ["plain", *map(str, rng.choice(habits, STEPS)), "plain"]


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


front_ends = pytest.mark.parametrize("ddp", [False, True], ids=["horovod", "ddp"])
SEEDS = seeds("200:220")
each_seed = pytest.mark.parametrize("seed", SEEDS)


@pytest.mark.ranks(2, 3)
@front_ends
@each_seed
def test_a_lossless_codec_trains_as_dense_does(seed, ddp, tmp_path):
    rng, options, kinds = draw(seed)
    options.update(momentum=rng.choice([0, 0.5]), weight_decay=rng.choice([0, 0, 0.25]))
    loop = Loop(ddp, "none", {"ef": True, **options}, seed, tmp_path / "state")
    for number, kind in enumerate(kinds):
        loop.step(kind)
        for name, weight in loop.weights().items():
            story = f"{name} after {kinds[: number + 1]} with {options}"
            np.testing.assert_allclose(weight, loop.dense.weights[name], atol=1e-4, err_msg=story)
    assert_equal_on_all_ranks(loop.weights().values())


@pytest.mark.ranks(2, 3)
@front_ends
@each_seed
def test_what_was_applied_plus_what_is_pending_went_in(seed, ddp, tmp_path):
    rng, options, kinds = draw(seed)
    name = str(rng.choice(["onebit", "onebit", "quantize-2", "topk", "randomk", "powersgd"]))
    if name not in ("randomk", "powersgd"):
        options["exchange"] = str(rng.choice(["gather", "sharded"]))
    loop = Loop(ddp, name, options, seed, tmp_path / "state")
    for number, kind in enumerate(kinds):
        loop.step(kind)
        if number % 5 == 0:  # So that most fates are found unasked.
            for key, left in loop.pending().items():
                story = f"{key} after {kinds[: number + 1]} with {name} {options}"
                np.testing.assert_allclose(left, loop.owed[key], atol=2e-3, err_msg=story)
    assert abs(loop.owed["first"]).max() > 0.1
    assert_equal_on_all_ranks(loop.weights().values())


@pytest.mark.ranks(2, 3)
@front_ends
@each_seed
def test_an_untidy_loop_loses_and_replays_nothing(seed, ddp):
    habits = [*torch_habits.IN_LOOPS, *["unused"] * ddp]
    script = Script(seed, habits, RANK, SIZE, hvd.allgather_object, may_sum=True)
    module = torch_habits.Weights()
    if ddp:
        start_distributed()
        model = torch.nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        loop = torch_habits.OwnLoop(script, module, model)
        model.register_comm_hook(*ddp_hook(script.compression, model))
    else:

        def distribute(plain):
            return hvd.DistributedOptimizer(plain, module.named_parameters(), script.compression)

        loop = torch_habits.OwnLoop(script, module, module, distribute)
    loop.run()
    assert_equal_on_all_ranks(loop.weights().values())


@pytest.mark.ranks(2, 3)
@front_ends
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])  # Each trains four times.
def test_state_is_that_of_the_weights_at_any_point_of_a_step(seed, ddp, tmp_path):
    def start(compression, weights):
        def distribute(module):
            plain = torch.optim.SGD(module.parameters(), RATE)
            if not ddp:
                return module, hvd.DistributedOptimizer(
                    plain, module.named_parameters(), compression
                )
            start_distributed()
            model = torch.nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.005)
            model.register_comm_hook(*ddp_hook(compression, model, plain))
            return model, plain

        return torch_habits.Preemptible(weights, distribute, retries=not ddp)

    Preemptions(seed, RANK, SIZE, start, tmp_path).run()
