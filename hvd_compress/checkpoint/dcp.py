"""`state_dict()` and `load_state_dict()` as `torch.distributed.checkpoint` needs them.

That library keeps one rank's copy of each key, and loads only the keys that a fresh object already
has. So it gets the whole state as one value, under a key of this rank's own. It gives an object no
sign of who is asking, or for which checkpoint, and may ask through the user's own wrapper, so only
the stack can tell.
"""

from __future__ import annotations

import functools
import inspect
import io
import re
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..compressors import Compressor
from ..transport.agreement import digest
from . import companion, group_of, load_from
from .archive import from_state_dicts, with_sharding

_LIBRARY = "torch.distributed.checkpoint"
_ASKERS = ("save", "async_save", "load")
_KEY, _MESH = re.compile(r"rank \d+ of (\d+)"), re.compile(r"mesh [0-9a-f]{16}")
#: For a load in which no rank gets a state of its own: whether rank 0 reads all of them.
_gathers: weakref.WeakKeyDictionary[Compressor, bool] = weakref.WeakKeyDictionary()


def answer(compression: Compressor) -> dict[str, Any] | None:
    """The `state_dict()` for that library, or None if another caller has asked."""
    _gathers.pop(compression, None)
    library = sys.modules.get(_LIBRARY)
    askers = {(getattr(library, n).__module__, n): n for n in _ASKERS if hasattr(library, n)}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        asker = askers.get((frame.f_globals.get("__name__"), frame.f_code.co_name))
        if asker == "load":
            return _wanted(compression, frame.f_locals)
        if asker:
            return {**_own(compression), _mesh(compression): 0}
    return None


def take(compression: Compressor, state: Mapping[str, Any]) -> bool:
    """Load what that library has made of an `answer`, and say whether `state` is such a thing."""
    keys = [key for key in map(str, state) if not _MESH.fullmatch(key)]
    if not all(map(_KEY.fullmatch, keys)):
        return False
    gathers, runtime = _gathers.pop(compression, None), compression._runtime
    if gathers:
        name = "the compressor's entry in the state that you load"
        load = functools.partial(load_from, compression, lambda: _archive(state), name)
        companion.resume(compression, load, name, fits=lambda: True)
    elif gathers is not None:
        runtime.replace({}, {})
        reason = "the checkpoint holds no state of a compressor that these ranks can share out."
        runtime.note_fresh_start(reason, warn=_place()[0] == 0)
    elif len(keys) == 1:
        compression.load_state_dict(_opened(state[keys[0]]))
    else:
        return False
    return True


def _wanted(compression: Compressor, call: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that this rank must read. `call` holds the arguments of the library's `load`."""
    try:
        stored = call["storage_reader"].read_metadata().state_dict_metadata
    except Exception:  # The library reports that itself, or has metadata for each rank.
        return _own(compression)
    names = {key.rpartition(".")[2] for key in stored}
    sizes = {int(match[1]) for match in filter(None, map(_KEY.fullmatch, names))}
    meshes, (rank, ranks) = set(filter(_MESH.fullmatch, names)), _place()
    group, dist = group_of(compression), sys.modules["torch.distributed"]
    callers = 1 if call["no_dist"] else dist.get_world_size(call["process_group"])
    everyone = group is not None and group.size == callers == ranks
    # Before `attach`, the mesh is not known yet.
    recut = compression._runtime.connect and meshes and _mesh(compression) not in meshes
    if ranks in sizes and not (recut and everyone):
        return _own(compression)
    gathers = _gathers[compression] = everyone and len(sizes) == 1
    size = max(sizes) if gathers and rank == 0 else 0
    return {f"rank {theirs} of {size}": b"" for theirs in range(size)}


def _place() -> tuple[int, int]:
    dist = sys.modules["torch.distributed"]
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _mesh(compression: Compressor) -> str:
    """A key that shows, with no value read, whether the weights are cut as they were."""
    sharding = compression._runtime.store.sharding
    return f"mesh {digest(sharding and sharding.describe())}"


def _own(compression: Compressor) -> dict[str, bytes]:
    state = with_sharding(compression._state(), compression._runtime.store)
    sys.modules["torch"].save(state, box := io.BytesIO())
    return {"rank {} of {}".format(*_place()): box.getvalue()}


def _opened(box: bytes) -> dict[str, Any]:
    state: dict[str, Any] = sys.modules["torch"].load(io.BytesIO(box), weights_only=True)
    return state


def _archive(boxes: Mapping[str, bytes]) -> Any:
    def states() -> Iterator[dict[str, Any]]:
        for rank in range(ranks := len(boxes)):
            state = _opened(boxes[f"rank {rank} of {ranks}"])
            shards = state.get("shard", (0, 1))[1]
            sizes = {tensor["ranks"] * shards for tensor in state["tensors"].values()}
            if sizes - {0, ranks} or (shards > 1 and "sharding" not in state):
                raise FileNotFoundError("the stored ranks' states do not make up one model's.")
            yield state

    return from_state_dicts(states())
