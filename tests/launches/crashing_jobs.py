"""Trainers that an error or a signal stops at a random point of a step, on some or all ranks.

The same job without compression shows which files must exist afterwards. Such a stop spoils the
process group, so each job has two new ranks. They are forks, which share the slow imports.
"""

import contextlib
import datetime
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import accelerate
import lightning
import numpy as np
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors import signal_connector
from transformers import Trainer

import hvd_compress as hc
from hvd_compress.torch import attach
from hvd_compress.torch.trainers import accelerator, rendezvous  # noqa: F401
from tests.preemptions import POINTS, FaultError
from tests.support import assert_same_bits, normal
from tests.trainers import Network, optimizer_for

STEPS, STOP = 5, 2


class Rank:
    """One rank of one job. It is stopped at `point` if it is among the `stopped`."""

    def __init__(self, folder, compressed, resume=None, point=None, stopped=()):
        self.folder, self.compressed, self.resume = folder, compressed, resume
        self.point, self.stopped = point, stopped

    def attach(self, trainer):
        if self.compressed:
            attach(hc.OneBit(momentum=0.5, bucket_bytes=8192), trainer)

    def reach(self, point, step):
        if (point, step) == (self.point, STOP) and dist.get_rank() in self.stopped:
            self.point = None
            self.stop()

    def stop(self):
        raise FaultError

    def loss(self, network, step):
        self.reach("before", step)
        x = torch.from_numpy(normal((4, 48), step, dist.get_rank()))
        (hidden := network.first(x)).register_hook(lambda _: self.reach("within", step))
        return (network.second(hidden.tanh()) - x.sin()).square().mean()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)


def in_lightning(rank):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return rank.loss(self.network, self.global_step)

        def on_before_optimizer_step(self, optimizer):
            rank.reach("between", self.global_step)

        def on_train_batch_end(self, *arguments):
            rank.reach("after", self.global_step - 1)

        def configure_optimizers(self):
            return rank.optimizer(self)

    (module := Module()).network = Network()
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_steps=STEPS,
        default_root_dir=rank.folder,
        enable_checkpointing=True,
        callbacks=[OnExceptionCheckpoint(rank.folder)],
        **quiet,
    )
    rank.trainer, barrier = trainer, trainer.strategy.barrier
    # Lightning's own barrier after the file is written would wait for the others in vain.
    trainer.strategy.barrier = lambda *name: len(rank.stopped) == 1 or barrier(*name)
    rank.attach(trainer)
    resume = rank.resume and min(rank.resume.glob("*.ckpt"))
    trainer.fit(module, torch.utils.data.DataLoader(range(99)), ckpt_path=resume)
    return module


def under_slurm(rank):
    def stop():
        os.environ["SLURM_JOB_ID"], signal_connector.call = "1", lambda *args, **how: 0
        rank.trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)
        raise Requeued

    rank.stop = stop
    OnExceptionCheckpoint.on_exception = lambda *arguments: None
    return in_lightning(rank)


class Requeued(FaultError):
    """It stands for the kill that follows."""


def in_accelerate(rank):
    class Model(Network):
        def forward(self, step):
            return rank.loss(self, step)

    class Steps(list):
        state_dict, load_state_dict = list.copy, list.extend

    rank.attach(trainer := accelerate.Accelerator(cpu=True))
    model, optimizer = trainer.prepare(network := Model(), rank.optimizer(network))
    trainer.register_for_checkpointing(done := Steps())
    if rank.resume:
        trainer.load_state(rank.resume)
    try:
        for step in range(len(done), STEPS):
            optimizer.zero_grad()
            trainer.backward(model(step))
            rank.reach("between", step)
            optimizer.step()
            done.append(step)
            rank.reach("after", step)
    except FaultError:
        trainer.save_state(rank.folder)
        raise
    return network


def in_hugging_face(rank):
    class Model(Network):
        def forward(self, x):
            return {"loss": rank.loss(self, trainer.state.global_step)}

    class Hooks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *others, **more):
            rank.reach("between", state.global_step)

        def on_optimizer_step(self, args, state, *others, **more):
            rank.reach("after", state.global_step)

    def stop():
        (manager,) = (
            c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
        )
        manager.kill_wait = 0
        signal.raise_signal(signal.SIGTERM)
        while not manager.is_checkpoint_requested:
            time.sleep(0.01)

    def save_if_complete(compression, path):
        """Without the state, the resumed job would not get the bits of the calm one."""
        if not any(path.parent.glob("*incomplete*")):
            hc.save(compression, path)

    hc.checkpoint.save = save_if_complete
    if not rank.compressed:  # The trainer's own ranks may race to remove one file.
        os.remove = lambda path: Path(path).unlink(missing_ok=True)
    arguments = transformers.TrainingArguments(
        rank.folder,
        use_cpu=True,
        max_steps=STEPS,
        save_strategy="no",
        enable_jit_checkpoint=True,
        disable_tqdm=True,
        report_to=[],
    )
    model, data, rank.stop = Model(), [{"x": torch.zeros(1)}] * 99, stop
    optimizers = rank.optimizer(model), None
    trainer = Trainer(
        model, arguments, train_dataset=data, callbacks=[Hooks()], optimizers=optimizers
    )
    rank.attach(trainer)
    trainer.train(rank.resume and str(min(rank.resume.glob("checkpoint-*"))))
    return model


def act(train, rank, number, notes):
    os.environ.update(
        RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
    )
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1")  # The store is a file.
    how = {"rank": number, "world_size": 2, "timeout": datetime.timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{notes}/store", **how)
    hc.state.arenas._FEW_VALUES *= train is not in_hugging_face  # As if the model were large.
    rendezvous._PATIENCE_SECONDS = 0.1 if len(rank.stopped) == 1 else 30
    with contextlib.suppress(FaultError):  # Any other error has hidden the job's own.
        weights = [weight.detach().flatten() for weight in train(rank).parameters()]
        np.save(notes / f"{number}.npy", torch.cat(weights))
    (notes / f"{number}.ended").touch()
    time.sleep(120)  # Its peer must not learn from a closed socket that it has stopped.


def play(train, root, compressed, **how):
    """The job's folder, the files of the trainer's own in it, and its weights if it has ended."""
    folder, notes = (Path(tempfile.mkdtemp(dir=root)) for _ in range(2))
    rank, fork = Rank(folder, compressed, **how), multiprocessing.get_context("fork")
    forks = [fork.Process(target=act, args=(train, rank, number, notes)) for number in range(2)]
    for process in forks:
        process.start()
    deadline, awaited = time.monotonic() + 50, rank.stopped or range(2)
    while not (ended := all((notes / f"{number}.ended").exists() for number in awaited)):
        if time.monotonic() > deadline or not all(process.is_alive() for process in forks):
            break
        time.sleep(0.02)
    for process in forks:
        process.kill(), process.join()
    assert ended, (train.__name__, compressed, how)
    files = {
        f.relative_to(folder) for f in folder.rglob("*") if not f.name.startswith("compression")
    }
    return folder, files, np.load(file) if (file := notes / "0.npy").exists() else None


def check(train, root, seed):
    rng, (_, _, calm) = np.random.default_rng(seed), play(train, root, True)
    # Hugging Face's own checkpoint has a collective, so it needs all ranks.
    subsets = [(0, 1)] * 2 if train is in_hugging_face else [(0, 1), (0,), (1,)]
    for stopped, point in zip(subsets, rng.permutation(POINTS)):
        print(train.__name__, point, stopped, flush=True)
        _, wanted, _ = play(train, root, False, point=point, stopped=stopped)
        folder, files, _ = play(train, root, True, point=point, stopped=stopped)
        assert files == wanted and (files or stopped == (1,))
        if 0 in stopped:
            _, _, resumed = play(train, root, True, resume=folder)
            if len(stopped) == 2:
                assert_same_bits(resumed, calm)
            else:  # It has lost the residuals and the momentum, and no more.
                assert 0 < abs(resumed - calm).max() < 0.01


if __name__ == "__main__":
    torch.set_num_threads(1)
    optimizer_for(Network()).step()  # This imports much of torch.
    for seed in map(int, sys.argv[2:]):
        for number, train in enumerate([in_lightning, under_slurm, in_accelerate, in_hugging_face]):
            check(train, sys.argv[1], [seed, number])
