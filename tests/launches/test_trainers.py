"""The trainers on 2 ranks, and what they do in one process."""

import functools
import pickle
import types

import accelerate
import pytest
import pytorch_lightning
from accelerate.utils import DDPCommunicationHookType
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from transformers import Trainer

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import assert_learns_digits, assert_same_bits, torchrun
from tests.trainers import TRAINERS, Job, Network, fresh_accelerate, lightning_trainer

from .runner import cases, run_cases


def test_cases(tmp_path):
    files = cases("trainers trainer_loops entries local_trainers")
    run_cases(functools.partial(torchrun, 2), 2, ["--noconftest", *files], tmp_path)


@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_the_example_learns_the_digits(name, tmp_path):
    assert_learns_digits(2, name, 80, cwd=tmp_path)


@fresh_accelerate()
def test_processes_that_each_train_alone_are_told(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="runs each alone.*cpu=True"):
        attach(hc.OneBit(), accelerate.Accelerator())


@pytest.mark.parametrize("run", TRAINERS.values(), ids=TRAINERS)
def test_one_process_trains_and_resumes_as_without_compression(run, tmp_path):
    dense, ours = run(Job(tmp_path / "dense")), run(Job(tmp_path / "ours", hc.OneBit()))
    again = run(Job(tmp_path / "again", hc.OneBit(), ours.checkpoint))
    for job in (ours, again):
        assert_same_bits(job.weights, dense.weights)
    assert ours.logs[0]["compression_ratio"] == 1 and "one rank" in str(ours.compression.stats())
    with pytest.raises(ValueError, match="a single process; leave both to the optimizer"):
        run(Job(tmp_path / "refused", hc.OneBit(weight_decay=0.1)))


@fresh_accelerate()
def test_accelerate_names_what_stands_in_the_way():
    handler = accelerate.DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.raises(ValueError, match="comm_hook=FP16 is already in place"):
        attach(hc.OneBit(), accelerate.Accelerator(kwargs_handlers=[handler]))
    attach(hc.OneBit(), twice := accelerate.Accelerator())
    with pytest.raises(ValueError, match="already has a compressor"):
        attach(hc.OneBit(), twice)
    (late := accelerate.Accelerator()).prepare(Network())
    with pytest.raises(ValueError, match="Call attach before prepare"):
        attach(hc.OneBit(), late)
    for kind, named in (("DEEPSPEED", "DeepSpeed"), ("FSDP", "first FSDP")):
        late.state.distributed_type = accelerate.DistributedType[kind]
        late.state.fsdp_plugin = types.SimpleNamespace(fsdp_version=1)
        with pytest.raises(ValueError, match=f"{named}.* exchanges gradients by itself"):
            attach(hc.OneBit(), late)


def test_lightning_names_what_stands_in_the_way(tmp_path):
    trainer = lightning_trainer(
        Job(tmp_path), strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook)
    )
    with pytest.raises(ValueError, match="ddp_comm_hook is already in place"):
        attach(hc.OneBit(), trainer)
    trainer._accelerator_connector.strategy = object.__new__(DeepSpeedStrategy)
    with pytest.raises(ValueError, match="DeepSpeed exchanges gradients by itself"):
        attach(hc.OneBit(), trainer)


@pytest.mark.parametrize(
    ("run", "package", "owner", "method", "fault"),
    [
        ("hugging_face", "transformers", Trainer, "_save_checkpoint", "lacks _save_checkpoint"),
        ("hugging_face", "transformers", Trainer, "_load_optimizer_and_scheduler", "lacks _load"),
        ("accelerate", "accelerate", accelerate.Accelerator, "is_fsdp2", "lacks is_fsdp2"),
        ("lightning", "lightning", _FitLoop, "_should_accumulate", "lacks _should_accumulate"),
    ],
)
def test_a_trainer_that_has_changed_is_named(
    run, package, owner, method, fault, tmp_path, monkeypatch
):
    def attach_to_changed(job, trainer):
        monkeypatch.delattr(owner, method)
        attach(job.compression, trainer)

    monkeypatch.setattr(Job, "attach", attach_to_changed)
    with pytest.raises(RuntimeError, match=f"know {package} .*{fault}.*install '{package}=="):
        TRAINERS[run](Job(tmp_path, hc.OneBit()))


def test_lightning_may_be_pickled_for_spawning_under_its_older_name_too():
    trainer = pytorch_lightning.Trainer(accelerator="cpu", logger=False)
    attach(hc.TopK(7), trainer)
    callback = pickle.loads(pickle.dumps(trainer)).callbacks[0]
    assert isinstance(callback, pytorch_lightning.Callback)
    assert callback._attachment.compression.get_config()["k"] == 7
