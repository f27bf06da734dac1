"""The state in Accelerate's checkpoints: a file for each rank, as it has for random states.

Many programs call `save_state` on the main process alone, so saving waits for no other rank.
Loading takes the files only if all are there, of one step.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ... import checkpoint
from ...checkpoint.archive import from_state_dicts, with_sharding
from ...checkpoint.files import replacing
from ...compressors import Compressor
from ...transport.agreement import together

PATTERN = "compression-*-of-*.pt"


def save(compression: Compressor, folder: Path) -> None:
    state = with_sharding(compression.state_dict(), compression._runtime.store)
    with replacing(own := _own_file(folder)) as partial:
        torch.save(state, partial)
    for file in folder.glob(PATTERN):  # Those of another job size are of older weights.
        if _ranks_of(file) != _ranks_of(own):
            file.unlink(missing_ok=True)


def load(compression: Compressor, folder: Path) -> None:
    """On all ranks. They read their own files if they can, since hosts need not share a folder."""
    everyone, own = checkpoint.group_of(compression), _own_file(folder)
    assert everyone is not None
    with together(everyone):
        state = _read(own) if own.exists() else None
    if len(set(everyone.gather_json(__name__, state and _step_of(state)))) == 1 and state:
        with together(everyone):
            compression.load_state_dict(state)
    else:
        name = str(folder / PATTERN)
        checkpoint.load_from(compression, lambda: from_state_dicts(_all_states(folder)), name)


def _own_file(folder: Path) -> Path:
    return folder / f"compression-{dist.get_rank()}-of-{dist.get_world_size()}.pt"


def _ranks_of(file: Path) -> str:
    return file.stem.rpartition("-")[2]


def _step_of(state: dict[str, Any]) -> int:
    return max((tensor["step"] for tensor in state["tensors"].values()), default=0)


def _read(file: Path) -> dict[str, Any]:
    try:
        _step_of(state := torch.load(file, weights_only=True))
    except Exception as error:
        raise ValueError(
            f"{file} is truncated, damaged or not a checkpoint ({error!r})."
        ) from error
    return state


def _all_states(folder: Path) -> Iterator[dict[str, Any]]:
    """Those of the ranks that saved last, one at a time."""
    firsts = sorted(folder.glob("compression-0-of-*.pt"), key=lambda f: f.stat().st_mtime)
    ranks, steps = int(_ranks_of(firsts[-1])) if firsts else 1, set()
    for rank in range(ranks):
        if (file := folder / f"compression-{rank}-of-{ranks}.pt").exists():
            steps.add(_step_of(state := _read(file)))
        # Shards can be put together only if the file says how the weights were cut.
        if not file.exists() or len(steps) > 1 or ("shard" in state and "sharding" not in state):
            raise FileNotFoundError("not every rank saved this step. Call save_state on all ranks.")
        yield state
