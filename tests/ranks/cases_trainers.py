"""`attach` on the real trainers, under torchrun. The same job without it gives the right values."""

import itertools
import pickle
import re
import shutil
from pathlib import Path

import accelerate
import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.nn.parallel import DistributedDataParallel

import hvd_compress as hc
from hvd_compress.torch import attach
from tests import trainers
from tests.exchange.job import Job as InProcess
from tests.model import pending
from tests.support import (
    FIXTURES,
    ROOT,
    TRAINER_CODE,
    assert_same_bits,
    code_blocks,
    make,
    normal,
    relative_error,
)
from tests.trainers import STEPS, TRAINERS, Job, Network, fresh_accelerate, optimizer_for

from .fsdp_world import RANK, assert_equal_on_all_ranks, everyones

each_trainer = pytest.mark.parametrize("run", TRAINERS.values(), ids=TRAINERS)
each_layout = pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])


@pytest.fixture
def folder(tmp_path):
    shared, numbers = everyones(tmp_path)[0], itertools.count()
    return lambda: shared / str(next(numbers))


def passes(model, step):
    model.zero_grad()
    model(torch.from_numpy(normal((4, 48), step, RANK)))["loss"].backward()
    return [p.grad.numpy().copy() for p in model.parameters()]


@each_trainer
@pytest.mark.parametrize(
    ("precision", "sharded"), [("no", False), ("bf16", False), ("scaled", False), ("no", True)]
)
def test_a_lossless_codec_gives_what_the_trainer_gives(run, precision, sharded, folder):
    how = {"precision": precision, "sharded": sharded}
    compression, dense = make("none"), run(Job(folder(), **how))
    ours = run(Job(folder(), compression, **how))
    np.testing.assert_allclose(
        ours.weights, dense.weights, atol=1e-6 if precision == "no" else 1e-3
    )
    assert compression.stats().steps == STEPS


@each_trainer
@each_layout
def test_it_compresses_logs_and_resumes_bit_equal(run, sharded, folder, monkeypatch):
    if sharded and accelerate.__version__.startswith("1.12."):  # It loses the optimizer's state.
        monkeypatch.setattr(
            trainers, "optimizer_for", lambda m: torch.optim.SGD(m.parameters(), 0.5)
        )
    whole = run(Job(folder(), hc.OneBit(ef=True), sharded=sharded))
    assert_equal_on_all_ranks([whole.weights])
    if RANK == 0:
        assert whole.logs and all(log["compression_ratio"] > 10 for log in whole.logs)
        assert all(0.3 < log["compression_error"] < 1 for log in whole.logs)
    again = run(Job(folder(), hc.OneBit(ef=True), whole.checkpoint, sharded=sharded))
    assert again.compression.stats().steps == STEPS // 2
    assert_same_bits(again.weights, whole.weights)


@each_trainer
def test_checkpoints_pass_between_dense_and_compressed_runs(run, folder, recwarn):
    dense = run(Job(folder()))
    ours = run(Job(folder(), make("none"), dense.checkpoint))
    np.testing.assert_allclose(ours.weights, dense.weights, atol=1e-6)
    assert "started from zero" in str(ours.compression.stats())
    assert any("started from zero" in str(w.message) for w in recwarn) == (RANK == 0)
    back = run(Job(folder(), resume=run(Job(folder(), make("none"))).checkpoint))
    np.testing.assert_allclose(back.weights, dense.weights, atol=1e-6)


@each_trainer
def test_the_state_of_another_codec_is_refused_with_the_way_out(run, folder):
    checkpoint = run(Job(folder(), hc.OneBit())).checkpoint
    with pytest.raises(ValueError, match=r"compressor='onebit'.*To resume without that state"):
        run(Job(folder(), hc.Quantize(), checkpoint))


@each_trainer
def test_residuals_follow_the_trainers_loss_scale(run, folder):
    found = run(Job(folder(), hc.OneBit(), precision="scaled"))
    blind = run(Job(folder(), hc.OneBit(loss_scale=lambda: 1), precision="scaled"))
    scales = [
        {tensor["scale"] for tensor in job.compression.state_dict()["tensors"].values()}
        for job in (found, blind)
    ]
    assert scales == [{4 * 2 ** (STEPS - 1)}, {1}]
    assert relative_error(found.weights, blind.weights) > 1e-3


@each_trainer
def test_it_finds_the_optimizer(run, folder):
    with pytest.raises(ValueError, match="momentum would be applied twice"):
        run(Job(folder(), hc.OneBit(momentum=0.9)))
    assert run(Job(folder(), hc.OneBit(ef="corrected"))).compression.stats().steps == STEPS


@each_trainer
@each_layout
def test_a_later_run_on_a_new_model_is_as_in_a_new_job(run, sharded, folder):
    compression = hc.OneBit()
    first, second = (run(Job(folder(), compression, sharded=sharded)) for _ in range(2))
    assert_same_bits(second.weights, first.weights)
    for again in (compression, hc.OneBit()):
        resumed = run(Job(folder(), again, second.checkpoint, sharded=sharded))
        assert_same_bits(resumed.weights, first.weights)


@each_trainer
def test_a_later_run_has_its_own_loss_scale(run, folder):
    compression = run(Job(folder(), hc.OneBit(), precision="scaled")).compression
    run(Job(folder(), compression))
    assert {tensor["scale"] for tensor in compression.state_dict()["tensors"].values()} == {1}


@each_trainer
def test_adam_is_corrected_and_resumes_bit_equal(run, folder, monkeypatch):
    monkeypatch.setattr(trainers, "optimizer_for", lambda m: torch.optim.AdamW(m.parameters()))
    whole, plain = (run(Job(folder(), hc.OneBit(adam_correction=on))) for on in (None, False))
    first = Job(None).end(Network(), None).weights
    assert abs(whole.weights - first).sum() > 1.02 * abs(plain.weights - first).sum()
    assert_same_bits(run(Job(folder(), hc.OneBit(), whole.checkpoint)).weights, whole.weights)


@fresh_accelerate()
def test_two_accelerators_that_take_turns_keep_their_residuals_apart():
    compression, models = hc.OneBit(), []
    for _ in range(2):
        attach(compression, trainer := accelerate.Accelerator(cpu=True))
        models.append(trainer.prepare(Network()))
    for step in range(2):
        assert passes(models[1], step)[0].any()
        models[0].zero_grad()
        (0 * models[0](torch.ones(4, 48))["loss"]).backward()
        assert not models[0].module.first.weight.grad.any()


def test_hugging_face_may_evaluate_before_it_trains(folder):
    plain = trainers.hugging_face(Job(folder(), hc.OneBit()))
    measured = trainers.hugging_face(Job(folder(), hc.OneBit()), evaluate_first=True)
    assert_same_bits(measured.weights, plain.weights)


@fresh_accelerate()
def test_accelerate_may_be_pickled_and_have_the_compressor_registered(folder):
    trainer, compression, path = accelerate.Accelerator(cpu=True), hc.OneBit(), folder()
    attach(compression, trainer)
    trainer.register_for_checkpointing(compression)
    copy = pickle.loads(pickle.dumps(trainer))
    model = trainer.prepare(Network())
    first = passes(model, 0)
    assert_same_bits(passes(copy.prepare(Network()), 0)[0], first[0])
    trainer.save_state(path)
    wanted = passes(model, 1)
    dist.barrier()
    trainer.load_state(path)
    assert_same_bits(passes(model, 1)[0], wanted[0])


def test_hugging_faces_history_has_the_figures_and_it_may_train_again(folder):
    with fresh_accelerate():
        job = trainers.hugging_face.__wrapped__(Job(folder(), hc.OneBit()))
        assert job.trainer.state.log_history[0]["compression_ratio"] > 10
        assert (job.checkpoint / "compression.hvdc").is_file()
        job.trainer.train()
    assert job.compression.stats().steps == 2 * STEPS


@fresh_accelerate()
def test_hugging_faces_upload_finds_the_state_in_the_checkpoint(folder, monkeypatch):
    def push(trainer, checkpoint):
        found.append(Path(checkpoint, "compression.hvdc").is_file())

    found, arguments = [], transformers.TrainingArguments(folder(), use_cpu=True, max_steps=1)
    trainer = transformers.Trainer(Network(), arguments, train_dataset=Job(None).data)
    attach(hc.OneBit(), trainer)
    monkeypatch.setattr(transformers.Trainer, "_push_from_checkpoint", push)
    monkeypatch.setattr(transformers.Trainer, "push_to_hub", lambda *args, **how: None)
    monkeypatch.setattr(transformers.Trainer, "_finish_current_push", lambda trainer: None)
    arguments.push_to_hub = True
    trainer.train()
    assert found == [True]


def test_lightning_may_fit_again(folder):
    job = Job(folder(), hc.OneBit())
    trainer, model = trainers.lightning_trainer(job, max_epochs=1), trainers.Module()
    job.attach(trainer)
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, torch.utils.data.DataLoader(job.data, trainers.BATCH))
    assert job.compression.stats().steps == STEPS
    assert_equal_on_all_ranks([job.end(model, None).weights])


@fresh_accelerate()
def test_accelerate_may_prepare_models_and_optimizers_one_at_a_time():
    trainer, compression = accelerate.Accelerator(cpu=True), hc.OneBit(momentum=0.9)
    attach(compression, trainer)
    trainer.prepare_model(Network(), evaluation_mode=True)
    models = trainer.prepare_model(Network()), trainer.prepare(Network())
    trainer.prepare(torch.optim.SGD(models[0].parameters(), 0.1))
    for model in models:
        assert_equal_on_all_ranks(passes(model, 0))
    assert compression.stats().steps == 2
    with pytest.raises(ValueError, match="momentum would be applied twice"):
        trainer.prepare_optimizer(optimizer_for(models[1]))
        passes(models[1], 1)


@pytest.mark.parametrize("reused", [False, True])
@fresh_accelerate()
def test_accelerate_may_save_on_the_main_process_alone(reused, folder, recwarn):
    trainer, compression, path = accelerate.Accelerator(cpu=True), hc.OneBit(), folder()
    attach(compression, trainer)
    model = trainer.prepare(Network())
    if reused:
        trainer.save_state(path)
    first = passes(model, 0)
    if trainer.is_main_process:
        trainer.save_state(path)
    dist.barrier()
    trainer.load_state(path)
    assert any("save_state on all ranks" in str(w.message) for w in recwarn) == (RANK == 0)
    assert_same_bits(passes(model, 0)[0], first[0])


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
@fresh_accelerate()
def test_accelerate_keeps_the_pending_mean_of_a_job_of_another_size(sharded, folder):
    job, compression = Job(path := folder(), sharded=sharded), hc.OneBit()
    trainers.set_up(job, trainer := accelerate.Accelerator(cpu=True))
    attach(compression, trainer)
    trainer.prepare(model := Network(), optimizer_for(model))
    trainer.save_state(path)
    shapes = {name: tuple(p.shape) for name, p in Network().named_parameters()}
    (earlier := InProcess(hc.OneBit, 3, shapes)).train(range(3))
    dist.barrier()
    if RANK == 0:
        for file in path.glob("compression-*"):
            file.unlink()
        for rank, theirs in enumerate(earlier.compressors):
            torch.save(theirs.state_dict(), path / f"compression-{rank}-of-3.pt")
    dist.barrier()
    trainer.load_state(path)
    got = sum(everyones(pending(compression.state_dict(), "first.weight")))
    assert relative_error(got, earlier.pending("first.weight")) < 1e-6
    trainer.save_state(path)
    dist.barrier()
    assert {file.stem[-4:] for file in path.glob("compression-*")} == {"of-2"}


@each_trainer
def test_a_damaged_state_raises_on_all_ranks(run, folder):
    checkpoint = run(Job(folder(), hc.OneBit())).checkpoint
    if RANK == 0 and checkpoint.is_dir():
        max(checkpoint.glob("compression*")).write_bytes(b"rubbish")
    elif RANK == 0:
        stored = torch.load(checkpoint)
        torch.save({**stored, "hvd_compress": stored["hvd_compress"][:100]}, checkpoint)
    dist.barrier()
    with pytest.raises(ValueError, match="To resume without that state"):
        run(Job(folder(), hc.OneBit(), checkpoint))


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
        for number, code in enumerate(code_blocks(page))
        if re.search(TRAINER_CODE, code)
    ],
)
@fresh_accelerate()
def test_the_code_of_the_docs_compresses(code, folder, monkeypatch):
    made, path, one_bit = [], folder(), hc.OneBit
    path.mkdir(exist_ok=True)
    monkeypatch.chdir(path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(hc, "OneBit", lambda **how: made.append(one_bit(**how)) or made[0])
    model, dataset = Network(), Job(path).data
    names = {"transformers": transformers, "accelerate": accelerate, "lightning": lightning}
    names.update(model=model, optimizer=optimizer_for(model), module=trainers.Module())
    names.update(dataset=dataset, loader=torch.utils.data.DataLoader(dataset, 4))
    exec(code, {**names, "training_arguments": transformers.TrainingArguments(path, use_cpu=True)})
    assert made[0].stats().ratio > 20


class Wrapper:
    """The usual way to hand a job's state to `torch.distributed.checkpoint`."""

    def __init__(self, compression):
        self.compression = compression

    def state_dict(self):
        return {"ours": self.compression.state_dict()}

    def load_state_dict(self, state):
        self.compression.load_state_dict(state["ours"])


@pytest.mark.parametrize("wrap", [lambda compression: compression, Wrapper])
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_distributed_checkpoint_gives_each_rank_its_own_state(save, wrap, folder):
    def start():
        attach(compression := hc.OneBit(momentum=0.5), model := DistributedDataParallel(Network()))
        return model, {"compression": wrap(compression)}

    (model, state), path = start(), folder()
    passes(model, 0)
    save(state, checkpoint_id=path)
    wanted = passes(model, 1)
    model, state = start()
    dcp.load(state, checkpoint_id=path)
    assert_same_bits(passes(model, 1)[0], wanted[0])
    dist.barrier()
    shutil.rmtree(path, ignore_errors=True)
    dist.barrier()
    dcp.save({"step": 1}, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path)
    assert_equal_on_all_ranks(passes(model, 2))


def assert_is_the_stored_state(compression):
    wanted = np.load(FIXTURES / "trainers-1" / "residuals.npy")[RANK]
    assert_same_bits(compression.state_dict()["tensors"]["weight"]["arrays"]["residual"], wanted)
    assert wanted.any()


def test_a_distributed_checkpoint_of_format_1_opens_whole():
    attach(compression := hc.OneBit(), DistributedDataParallel(torch.nn.Linear(32, 32, False)))
    dcp.load({"compression": compression}, checkpoint_id=FIXTURES / "trainers-1" / "dcp")
    assert_is_the_stored_state(compression)


@fresh_accelerate()
def test_accelerates_state_of_format_1_opens_whole(folder):
    trainer, compression, path = accelerate.Accelerator(cpu=True), hc.OneBit(), folder()
    attach(compression, trainer)
    trainer.prepare(torch.nn.Linear(32, 32, False))
    trainer.save_state(path)
    shutil.copy(FIXTURES / "trainers-1" / f"compression-{RANK}-of-2.pt", path)
    dist.barrier()
    trainer.load_state(path)
    assert_is_the_stored_state(compression)
