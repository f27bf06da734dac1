"""A LoRA fine-tune of distilgpt2 through Hugging Face's Trainer, dense and compressed.

python -m benchmarks.lora [--link 100mbit] [--steps 40] [--seeds 3] [--rank 8]

It needs `pip install transformers accelerate peft`, and downloads the model.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time

import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers

from hvd_compress import OneBit
from hvd_compress.cli import launch, links
from hvd_compress.torch import attach

from .convergence.tasks import FineTune

_BATCH, _RATE = 2, 1e-3


class _Task(FineTune):
    length, held_out = 64, 64


def train(args: argparse.Namespace, seed: int, compressed: bool) -> dict[str, object]:
    """Bytes are for one rank and step, as the operating system counted them."""
    task = _Task()
    torch.manual_seed(seed)
    network = task.model()
    adapters = peft.LoraConfig(r=args.rank, target_modules=["c_attn", "c_proj", "c_fc"])
    model = peft.get_peft_model(network.inner, adapters)
    windows, _ = task.draw(np.random.default_rng(seed), 2 * _BATCH * args.steps)
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: object, **others: object) -> None:
            marks.append((time.perf_counter(), links.bytes_sent()))

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=args.steps,
            per_device_train_batch_size=_BATCH,
            learning_rate=_RATE,
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
            remove_unused_columns=False,
        )
        data = [{"input_ids": window, "labels": window} for window in windows]
        trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Clock()])
        if compressed:
            attach(OneBit(), trainer)
        trainer.train()
    seconds, sent = np.median(np.diff(marks, axis=0), 0)
    with torch.no_grad():
        loss = task.score(network.eval())
    return {
        "seed": seed,
        "compressed": compressed,
        "loss": loss,
        "bytes": sent / 2,
        "step": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=links.name_of, default="100mbit")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    args = parser.parse_args()
    if not launch.is_a_rank():
        task = _Task()
        with torch.no_grad():  # This also fills the cache, since the ranks have no way out.
            print(f"Before training, the held-out loss is {task.score(task.model()):.3f}.")
        os.environ["HF_HUB_OFFLINE"] = "1"
        arguments = ["-m", "benchmarks.lora", *sys.argv[1:]]
        sys.exit(launch.run_ranks(2, arguments, args.link, horovod=False).returncode)
    for seed in range(args.seeds):
        for compressed in (False, True):
            result = train(args, seed, compressed)
            if dist.get_rank() == 0:
                print(json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
