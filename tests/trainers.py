"""One small job in each trainer, with the same arguments and results. It runs on any ranks."""

import contextlib
import dataclasses
import os
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.tracking import GeneralTracker
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from hvd_compress.torch import attach
from tests.support import normal

SIZE, BATCH, STEPS = int(os.environ.get("WORLD_SIZE", 1)), 4, 6

# Hugging Face's `Trainer` 5.0 asks for this device when it resumes on CPUs, and torch knows none.
torch.serialization.register_package(
    11, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(48, 256), nn.Linear(256, 48)

    def forward(self, x):
        return {"loss": (self.second(self.first(x).tanh()).float() - x.sin()).square().mean()}


@dataclasses.dataclass
class Job:
    """It accumulates 2 batches, clips, and saves after 3 steps, which is one epoch."""

    folder: Path
    compression: object = None
    resume: Path = None
    precision: str = "no"  # or bf16, or scaled
    sharded: bool = False

    def __post_init__(self):
        self.logs, self.checkpoint = [], None
        self.data = [{"x": x} for x in torch.from_numpy(normal((BATCH * SIZE * STEPS, 48)))]

    def attach(self, trainer):
        if self.compression is not None:
            attach(self.compression, trainer)

    def scaler(self):
        """No trainer makes one for the CPU. This one doubles its scale in every step."""
        return torch.amp.GradScaler("cpu", 4.0, growth_interval=1)

    def end(self, model, checkpoint):
        whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
        self.weights = torch.cat([p.detach().flatten() for p in whole]).numpy()
        self.checkpoint = checkpoint
        if SIZE > 1:
            torch.distributed.barrier()
        return self


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)


@contextlib.contextmanager
def fresh_accelerate():
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def set_up(job, accelerator):
    """Accelerate offers neither loss scaling nor FSDP2 on the CPU, though both work there."""
    if job.precision == "scaled":
        accelerator.scaler, accelerator.native_amp = job.scaler(), True
        accelerator.state._mixed_precision = "fp16"
    if job.sharded:
        state = accelerator.state
        state.distributed_type = PartialState().distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        state.parallelism_config = accelerate.ParallelismConfig(2, SIZE // 2)
        names = "dp_replicate", "dp_shard_cp"
        state.device_mesh = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=names)


@fresh_accelerate()
def hugging_face(job, evaluate_first=False):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, *arguments, logs, **others):
            job.logs += [dict(logs)] * ("loss" in logs)

    arguments = transformers.TrainingArguments(
        job.folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1,
        bf16=job.precision == "bf16",
        save_steps=3,
        logging_steps=2,
        disable_tqdm=True,
        report_to=[],
    )
    model = Network()
    job.trainer = trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=job.data,
        callbacks=[Reporter()],
        optimizers=(optimizer_for(model), None),
    )
    set_up(job, trainer.accelerator)
    trainer.is_fsdp_enabled = job.sharded
    job.attach(trainer)
    if evaluate_first:
        trainer.evaluate(job.data)
    trainer.train(job.resume and str(job.resume))
    return job.end(model, job.folder / "checkpoint-3")


@fresh_accelerate()
def accelerator(job):
    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step=None):
            job.logs.append(values)

    precision = "bf16" if job.precision == "bf16" else "no"
    trainer = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=2, mixed_precision=precision, log_with=Tracker()
    )
    trainer.init_trackers("test")
    set_up(job, trainer)
    job.attach(trainer)
    model, batches = Network(), torch.utils.data.DataLoader(job.data, BATCH)
    model, optimizer, batches = trainer.prepare(model, optimizer_for(model), batches)
    if job.resume:
        trainer.load_state(job.resume)
    for epoch in range(bool(job.resume), 2):
        for batch in batches:
            with trainer.accumulate(model):
                trainer.backward(loss := model(**batch)["loss"])
                if trainer.sync_gradients:
                    trainer.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        trainer.log({"loss": loss.item()})
        trainer.save_state(job.folder / str(epoch))
    return job.end(model, job.folder / "0")


class Module(lightning.LightningModule):
    def __init__(self, sharded=False):
        super().__init__()
        self.network, self.sharded = Network(), sharded

    def configure_model(self):
        if self.sharded:
            fully_shard(self.network, mesh=self.device_mesh)

    def training_step(self, batch):
        return self.network(**batch)["loss"]

    def configure_optimizers(self):
        return optimizer_for(self)


class ListLogger(Logger):
    name = version = "list"

    def __init__(self, logs):
        super().__init__()
        self.logs = logs

    def log_metrics(self, metrics, step):
        self.logs.append(metrics)

    def log_hyperparams(self, *arguments):
        pass


def lightning_trainer(job, **changes):
    settings = {
        "accelerator": "cpu",
        "devices": SIZE,
        "strategy": ModelParallelStrategy(2, SIZE // 2) if job.sharded else "auto",
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.1,
        "callbacks": [ModelCheckpoint(job.folder, "{epoch}", save_top_k=-1)],
        "logger": ListLogger(job.logs),
        "log_every_n_steps": 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if job.precision == "bf16":
        settings["precision"] = "bf16-mixed"
    elif job.precision == "scaled":
        settings["plugins"] = [MixedPrecision("16-mixed", "cpu", job.scaler())]
    return lightning.Trainer(**{**settings, **changes})


def in_lightning(job):
    trainer, model = lightning_trainer(job), Module(job.sharded)
    job.attach(trainer)
    trainer.fit(model, torch.utils.data.DataLoader(job.data, BATCH), ckpt_path=job.resume)
    return job.end(model, job.folder / "epoch=0.ckpt")


TRAINERS = {"hugging_face": hugging_face, "accelerate": accelerator, "lightning": in_lightning}
