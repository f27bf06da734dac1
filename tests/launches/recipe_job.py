"""Runs a script of docs/restarts.md. Its `batch` notes each step, and kills a rank at some."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.model import pending
from tests.support import ROOT, code_blocks, normal

number, steps, fatal = map(int, sys.argv[1:])
torch.set_num_threads(1)
model = torch.nn.Linear(64, 64)
names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 4, momentum=0.5)}


def batch(step):
    world = names.get("hvd")
    rank, size = (world.rank(), world.size()) if world else (dist.get_rank(), dist.get_world_size())
    state = names["compression"].state_dict()
    left = pending(state, "weight") if state["tensors"]["weight"]["step"] else 0
    note = {"step": step, "size": size, "counted": state["tensors"]["weight"]["step"]}
    note.update(pending=float((left * normal((64, 64))).sum()), weight=model.weight.sum().item())
    with Path("journal").open("a") as journal:
        print(json.dumps({**note, "rank": rank}), file=journal)
    if step == fatal and os.environ.get("DOOMED"):
        os.kill(os.getppid(), signal.SIGKILL)  # This is the host's own torchrun.
    if step == fatal and (os.environ.get("DOOMED") or world):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.from_numpy(normal((64, 64), step, rank))
    return x, x + 0.05 * torch.from_numpy(normal((64, 64), step, rank, 1))


names.update(batch=batch, steps=steps, loss_of=torch.nn.functional.mse_loss)
exec(list(code_blocks(ROOT / "docs" / "restarts.md"))[number], names)
print(f"error {(model.weight - torch.eye(64)).abs().max():.4f}")
