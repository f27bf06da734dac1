"""The trainers on 2 ranks, and what they do in one process."""

import pickle
import re
import types

import accelerate
import pytest
import pytorch_lightning
from accelerate.utils import DDPCommunicationHookType
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import hvd_compress as hc
from hvd_compress.torch import attach
from tests.support import ROOT, assert_same_bits, torchrun
from tests.trainers import TRAINERS, Job, Network, fresh_accelerate, lightning_trainer

from .test_cases import arguments_for


def test_cases():
    done = torchrun(2, *arguments_for("trainers"), "--noconftest", timeout=900)
    assert len(re.findall(r"\d+ passed", done.stdout)) == 2


@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_the_example_learns_the_digits(name, tmp_path):
    done = torchrun(2, ROOT / "examples" / f"train_{name}.py", "--epochs", 2, cwd=tmp_path)
    accuracy, ratio = re.search(r"accuracy ([\d.]+)%.* ([\d.]+) times", done.stdout).groups()
    assert float(accuracy) > 80 and float(ratio) > 25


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


def test_lightning_may_be_pickled_for_spawning_under_its_older_name_too():
    trainer = pytorch_lightning.Trainer(accelerator="cpu", logger=False)
    attach(hc.TopK(7), trainer)
    callback = pickle.loads(pickle.dumps(trainer)).callbacks[0]
    assert isinstance(callback, pytorch_lightning.Callback)
    assert callback._attachment.compression.get_config()["k"] == 7
