"""`state_dict()` as `torch.distributed.checkpoint` needs it.

That library keeps one rank's copy of each key, and loads only the keys that a fresh object already
has. So it gets the whole state as one value, under a key of this rank's own. It gives an object no
sign of who is asking, and may ask through the user's own wrapper, so only the stack can tell.
"""

from __future__ import annotations

import importlib
import io
import re
import sys
import traceback
from collections.abc import Mapping
from typing import Any

_ASKERS = ("save", "async_save", "load")


def boxed_if_asked(state: dict[str, Any]) -> dict[str, Any]:
    library = sys.modules.get("torch.distributed.checkpoint")
    askers = {getattr(library, name).__module__ for name in _ASKERS if hasattr(library, name)}
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if askers.isdisjoint(callers):
        return state
    dist = sys.modules["torch.distributed"]
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sys.modules["torch"].save(state, box := io.BytesIO())
    return {f"rank {rank} of {ranks}": box.getvalue()}


def unboxed(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if len(state) == 1 and re.fullmatch(r"rank \d+ of \d+", key := str(*state)):
        state = importlib.import_module("torch").load(io.BytesIO(state[key]), weights_only=True)
    return state
