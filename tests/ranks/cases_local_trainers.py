"""Local steps under the trainers and the other ways in, on 2 ranks that are each on their own."""

# ruff: noqa: F811

import functools
import os
import signal
import time

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import transformers

import hvd_compress as hc
from hvd_compress.torch import attach
from hvd_compress.torch.trainers import rendezvous
from tests import trainers
from tests.support import assert_same_bits
from tests.trainers import STEPS, Job, Module, Network, fresh_accelerate, lightning_trainer
from tests.unedited import LOOPS, train

from .cases_trainers import each_layout, each_trainer, folder  # noqa: F401
from .fsdp_world import RANK, assert_close, assert_equal_on_all_ranks, everyones, weights


def are_equal(model):
    return len({b"".join(map(bytes, theirs)) for theirs in everyones(weights(model))}) == 1


@each_trainer
@each_layout
def test_a_trainer_meets_to_save_and_to_finish_and_resumes(run, sharded, folder, monkeypatch):
    """The optimizer has no state, of which a checkpoint would keep only one host's."""
    monkeypatch.setattr(trainers, "optimizer_for", lambda m: torch.optim.SGD(m.parameters(), 0.5))
    new = functools.partial(hc.OneBit, local_steps=2, outer_momentum=0.5)
    whole = run(Job(folder(), new(), sharded=sharded))
    assert_equal_on_all_ranks([whole.weights])
    stats = whole.compression.stats()
    assert (stats.steps, stats.meetings) == (STEPS, 4)
    assert RANK or all(log["compression_ratio"] > 10 for log in whole.logs)
    again = run(Job(folder(), new(), whole.checkpoint, sharded=sharded))
    assert_same_bits(again.weights, whole.weights)


@fresh_accelerate()
def test_hugging_face_evaluates_and_ends_with_shared_weights(folder, monkeypatch):
    class Watcher(transformers.TrainerCallback):
        def on_evaluate(self, *arguments, **others):
            seen.append(are_equal(model))

        def on_step_end(self, arguments, state, control, **others):
            if RANK == 0 and state.global_step == 1:
                with pytest.warns(UserWarning, match="this host's own weights"):
                    trainer.save_model()
            seen.append(are_equal(model))

    monkeypatch.setattr(rendezvous, "_PATIENCE_SECONDS", 0.1)
    how = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(folder(), use_cpu=True, max_steps=2, **how)
    model, data, seen = Network(), Job(None).data, []
    trainer = transformers.Trainer(model, arguments, None, data, data, callbacks=[Watcher()])
    attach(hc.OneBit(local_steps=9), trainer)
    trainer.train()
    assert seen == [False, False, True]
    arguments.eval_strategy = "no"
    trainer.train()
    assert seen[3:] == [False, False] and are_equal(model)


@fresh_accelerate()
def test_a_signal_that_finds_the_hosts_at_different_steps_gives_one_whole_checkpoint(folder):
    class Signaller(transformers.TrainerCallback):
        def on_step_begin(self, arguments, state, control, **others):
            time.sleep(0.1 * RANK)
            if state.global_step == 1 + 2 * RANK:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)

    how = {"enable_jit_checkpoint": True, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(str(folder()), use_cpu=True, max_steps=30, **how)
    model, data = Network(), Job(None).data
    trainer = transformers.Trainer(model, arguments, None, data, callbacks=[Signaller()])
    for callback in trainer.callback_handler.callbacks:
        if manager := getattr(callback, "jit_manager", None):
            manager.kill_wait = 0
    attach(hc.OneBit(local_steps=9), trainer)
    trainer.train()
    (step,) = set(everyones(trainer.state.global_step))
    assert 4 < step <= 10 and os.listdir(arguments.output_dir) == [f"checkpoint-{step}"]
    files = os.listdir(saved := f"{arguments.output_dir}/checkpoint-{step}")
    assert "compression.hvdc" in files and "checkpoint-is-incomplete.txt" not in files
    stored = safetensors.torch.load_file(f"{saved}/model.safetensors")
    assert stored["first.weight"].equal(model.first.weight) and are_equal(model)


def test_lightning_validates_and_ends_with_shared_weights(folder):
    class Validated(Module):
        def validation_step(self, batch):
            seen.append(are_equal(self))

        def on_train_end(self):
            self.network.first.bias.data += RANK

    how = {"max_steps": 3, "val_check_interval": 2, "accumulate_grad_batches": 1, "callbacks": []}
    job, model, seen = Job(folder(), hc.OneBit(local_steps=9)), Validated(), []
    trainer = lightning_trainer(job, enable_checkpointing=False, num_sanity_val_steps=0, **how)
    job.attach(trainer)
    trainer.fit(model, *[torch.utils.data.DataLoader(job.data, trainers.BATCH)] * 2)
    assert seen and all(seen) and are_equal(model) and job.compression.stats().meetings == 3


@fresh_accelerate()
def test_accelerate_may_save_on_its_main_process_alone(folder, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PATIENCE_SECONDS", 0.1)
    attach(hc.OneBit(local_steps=9), accelerator := accelerate.Accelerator(cpu=True))
    model, optimizer = accelerator.prepare(net := Network(), trainers.optimizer_for(net))
    train(model, optimizer, accelerator.backward)
    if RANK == 0:
        with pytest.warns(UserWarning, match="this host's own weights"):
            accelerator.save_state(folder())
    assert not are_equal(model)
    accelerator.wait_for_everyone()
    assert are_equal(model)


def test_fabric_saves_shared_weights(folder):
    (fabric := lightning.Fabric(accelerator="cpu", devices=2)).launch()
    attach(hc.OneBit(local_steps=9), fabric)
    model, optimizer = fabric.setup(net := Network(), trainers.optimizer_for(net))
    train(model, optimizer, fabric.backward)
    fabric.save(path := folder(), {"model": model})
    assert are_equal(model)
    assert torch.load(path)["model"]["first.weight"].equal(net.first.weight)


def test_every_way_in_takes_the_same_local_steps():
    got = {
        name: loop(functools.partial(attach, hc.OneBit(local_steps=3)))
        for name, loop in LOOPS.items()
    }
    assert_equal_on_all_ranks(list(got.values()))
    assert_close(list(got.values()), [got["ddp"]] * len(got))
