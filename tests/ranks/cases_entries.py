"""The other ways in: Fabric, `replicate`, and the callbacks that a config can name."""

import functools
import sys

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.cli import LightningCLI

import hvd_compress as hc
import hvd_compress.lightning
import hvd_compress.transformers
from hvd_compress.torch import attach
from tests import trainers
from tests.support import assert_same_bits
from tests.trainers import STEPS, Job, Network
from tests.unedited import LOOPS

from .cases_trainers import folder  # noqa: F401
from .fsdp_world import RANK


@pytest.mark.parametrize("name", ["replicate", "fabric-before", "fabric-after", "fabric-fsdp"])
def test_it_gives_the_bits_of_ddp(name):
    got, wanted = (LOOPS[n](functools.partial(attach, hc.OneBit())) for n in (name, "ddp"))
    assert_same_bits(got, wanted)
    assert (got != LOOPS[name]()).any()


def test_a_fabric_that_has_set_up_its_model_says_what_to_pass():
    (fabric := lightning.Fabric(accelerator="cpu", devices=2)).launch()
    fabric.setup(Network())
    with pytest.raises(ValueError, match="before setup, or with the model and optimizer"):
        attach(hc.OneBit(), fabric)


class ByCallback(Job):
    """It adds the callback in the place of calling `attach`."""

    def attach(self, trainer):
        if isinstance(trainer, transformers.Trainer):
            trainer.add_callback(hvd_compress.transformers.CompressionCallback(self.compression))
        else:
            trainer.callbacks.append(hvd_compress.lightning.CompressionCallback(self.compression))


@pytest.mark.parametrize("run", [trainers.hugging_face, trainers.in_lightning])
def test_a_named_callback_trains_and_resumes_as_attach_does(run, folder):  # noqa: F811
    wanted, whole = run(Job(folder(), hc.Sketch(50))), run(ByCallback(folder(), "sketch,ratio=50"))
    assert_same_bits(whole.weights, wanted.weights)
    assert RANK or whole.logs[0]["compression_ratio"] > 10
    config = {"compressor": "sketch", "ratio": 50}
    assert_same_bits(run(ByCallback(folder(), config, whole.checkpoint)).weights, wanted.weights)


@trainers.fresh_accelerate()
@pytest.mark.parametrize("late", [False, True])
def test_hugging_face_takes_the_callback_as_an_argument_and_refuses_a_late_attach(late, tmp_path):
    class Late(transformers.TrainerCallback):
        def on_train_begin(self, *arguments, **others):
            attach(hc.OneBit(), trainer)

    callback = Late() if late else hvd_compress.transformers.CompressionCallback()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=2, report_to=[])
    trainer = transformers.Trainer(Network(), arguments, None, Job(None).data, callbacks=[callback])
    if late:
        with pytest.raises(ValueError, match="Call attach before train"):
            trainer.train()
    else:
        trainer.train()
        assert callback.compression.stats().ratio > 10


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_lightning_takes_attach_in_setup_and_refuses_it_later(hook, tmp_path):
    compression, job = hc.OneBit(), Job(tmp_path)
    own = type("Own", (lightning.Callback,), {hook: lambda _, t, *a, **k: attach(compression, t)})
    trainer = trainers.lightning_trainer(job, callbacks=[own()], enable_checkpointing=False)
    fit = functools.partial(
        trainer.fit, trainers.Module(), torch.utils.data.DataLoader(job.data, 4)
    )
    if hook == "setup":
        fit()
        assert compression.stats().steps == STEPS
    else:
        with pytest.raises(ValueError, match="before fit, or in a callback's setup"):
            fit()


class Module(trainers.Module):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Job(None).data, 4)


def test_lightnings_command_line_takes_the_callback_from_yaml(tmp_path, monkeypatch):
    (config := tmp_path / "run.yaml").write_text("""
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 2
  barebones: true
  callbacks:
    - class_path: hvd_compress.lightning.CompressionCallback
      init_args:
        compression: sketch,ratio=100
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(config)])
    *_, callback = LightningCLI(Module, save_config_callback=None).trainer.callbacks
    assert callback.compression.stats().ratio > 30
