"""Random untidy loops in the three trainers, and models whose parts train at different times."""

import accelerate
import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests import trainers
from tests.habits import RATE, Script
from tests.support import make, normal

from .fsdp_world import RANK, SIZE, assert_close, assert_equal_on_all_ranks, everyones, weights
from .torch_habits import IN_HOOKS, Actor, Weights


def numbers(script):
    """The trainers count the batches, and the script fills them."""
    return [{"x": torch.zeros(1)}] * (len(script.kinds) * SIZE)


@trainers.fresh_accelerate()
def hugging_face(actor, job):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = actor.module

        def forward(self, x):
            return {"loss": self.inner(actor.script.batch(actor.step))}

    class Hooks(transformers.TrainerCallback):
        def on_step_begin(self, *arguments, **others):
            actor.begin()

        def on_pre_optimizer_step(self, *arguments, **others):
            actor.edit()

        def on_optimizer_step(self, *arguments, **others):
            actor.end()

    arguments = transformers.TrainingArguments(
        job.folder,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    optimizers = torch.optim.SGD(actor.module.parameters(), RATE), None
    data = numbers(actor.script)
    trainer = transformers.Trainer(
        Model(), arguments, train_dataset=data, callbacks=[Hooks()], optimizers=optimizers
    )
    trainers.set_up(job, trainer.accelerator)
    trainer.is_fsdp_enabled = job.sharded
    job.attach(trainer)
    trainer.train()


@trainers.fresh_accelerate()
def accelerator(actor, job):
    trainers.set_up(job, trainer := accelerate.Accelerator(cpu=True))
    job.attach(trainer)
    plain = torch.optim.SGD(actor.module.parameters(), RATE)
    model, optimizer = trainer.prepare(actor.module, plain)
    for _ in actor.script.kinds:
        trainer.backward(model(actor.begin()))
        actor.edit()
        optimizer.step()
        actor.end()
        optimizer.zero_grad()


def fit(job, module, batches, **settings):
    quiet = {"max_epochs": 1, "gradient_clip_val": None, "logger": False, "callbacks": []}
    trainer = trainers.lightning_trainer(job, enable_checkpointing=False, **quiet, **settings)
    job.attach(trainer)
    trainer.fit(module, torch.utils.data.DataLoader(batches))


def in_lightning(actor, job):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = actor.module

        def configure_model(self):
            if job.sharded:
                fully_shard(self.inner, mesh=self.device_mesh)

        def training_step(self, batch):
            return self.inner(actor.begin())

        def on_before_optimizer_step(self, optimizer):
            actor.edit()

        def on_train_batch_end(self, *arguments):
            actor.end()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    fit(job, Module(), numbers(actor.script), accumulate_grad_batches=1)


@pytest.mark.parametrize("run", [hugging_face, accelerator, in_lightning])
@pytest.mark.parametrize("seed", range(500, 506))
def test_untidy_hooks_lose_and_replay_nothing(run, seed, tmp_path):
    script = Script(seed, IN_HOOKS, RANK, SIZE, everyones)
    actor = Actor(script, Weights())
    run(actor, trainers.Job(tmp_path, script.compression, sharded=seed in (501, 502, 504)))
    assert actor.step == len(script.kinds) - 1
    assert_equal_on_all_ranks(list(actor.weights().values()))


class Tasks(lightning.LightningModule):
    """Two heads take turns, and the trunk is thawed after the first step."""

    def configure_model(self):
        torch.manual_seed(0)
        self.trunk, self.heads = nn.Linear(32, 64), nn.ModuleList(nn.Linear(64, 32) for _ in "ab")
        for part in (self.trunk.requires_grad_(False), *self.heads):
            fully_shard(part, mesh=self.device_mesh)

    def on_train_batch_end(self, outputs, batch, number):
        if number == 1:
            self.trunk.requires_grad_()

    def training_step(self, x, number):
        return (self.heads[number % 2](self.trunk(x).tanh()) - x.sin()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def test_lightning_exchanges_each_sharded_part_whenever_it_trains(tmp_path):
    batches, results = list(torch.from_numpy(normal((8 * SIZE, 32)))), []
    for compression in (None, make("none")):
        fit(trainers.Job(tmp_path, compression, sharded=True), module := Tasks(), batches)
        results.append(weights(module))
    assert_close(*results)
    assert len(compression.stats().tensors) == 6


@trainers.fresh_accelerate()
def test_accelerate_compresses_a_sharded_model_that_is_thawed_later(tmp_path):
    job, module = trainers.Job(tmp_path, make("none"), sharded=True), Weights()
    trainers.set_up(job, trainer := accelerate.Accelerator(cpu=True))
    job.attach(trainer)
    model, _ = trainer.prepare(module.requires_grad_(False), torch.optim.SGD(module.parameters()))
    model.requires_grad_()
    trainer.backward(model({"second": np.full(1300, RANK, np.float32)}))
    assert model.second.grad.full_tensor().eq((SIZE - 1) / 2).all()
    assert job.compression.stats().steps == 1
