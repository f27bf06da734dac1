"""`state_dict()` and `load_state_dict()` as `torch.distributed.checkpoint` needs them.

That library keeps one rank's copy of each key, and loads only the keys that a fresh object already
has. So it gets the whole state as one value, under a key of this rank's own. It gives an object no
sign of who is asking, or for which checkpoint, and may ask through the user's own wrapper, so only
the stack can tell.

Each rank loads its own value. If any rank has none that fits, the model's first rank reads all of
them, and shares them out as `load` does.
"""

from __future__ import annotations

import functools
import inspect
import io
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from ..compressors import Compressor
from ..state import WHOLE, Store
from ..transport.group import Group
from . import companion, load_from
from .archive import from_state_dicts, with_sharding

#: The local variables of the library's `load`.
Call = Mapping[str, Any]

_LIBRARY = "torch.distributed.checkpoint"
_ASKERS = ("save", "async_save", "load")
_KEY = re.compile(r"rank \d+ of \d+")
# A user's wrapper may have added to that key, or replaced its spaces.
_STORED_KEY = re.compile(r"(.*)rank.(\d+).of.(\d+)(.*)")
_NO_STATE = "no state of this compressor was found in the checkpoint."
_NOT_SHARED = (
    "no state of this rank was found in the checkpoint, and this load cannot share out that of "
    "other ranks. Call attach first and load on all of the model's ranks, or use "
    "hvd_compress.save and load."
)


def answer(compression: Compressor) -> dict[str, Any] | None:
    """The `state_dict()` for that library, or None if another caller has asked."""
    asker, call = _asker()
    if not asker:
        return None
    if asker != "load":
        state = with_sharding(compression._state(), compression._runtime.store)
        sys.modules["torch"].save(state, box := io.BytesIO())
        return {_own_key(): box.getvalue()}
    if (stored := _stored(call)) is not None and not any(_own_key() in each for each in stored):
        # A key that is not stored would fail the whole load, but an empty mapping asks for nothing.
        group = _loading_group(compression, call)
        common = set.intersection(*map(set, stored)) if stored and group and not group.rank else ()
        return {_own_key(): {}, **dict.fromkeys(sorted(common)[:1], b"")}
    return {_own_key(): b""}


def take(compression: Compressor, state: Mapping[str, Any]) -> bool:
    """Load what that library has made of an `answer`, and say whether `state` is such a thing."""
    if not (state and all(_KEY.fullmatch(str(key)) for key in state)):
        return False
    (asker, call), runtime = _asker(), compression._runtime
    group = _loading_group(compression, call) if asker else None
    box = state.get(_own_key(), next(iter(state.values())))
    own = _opened(box) if box else None
    if group and not all(group.gather_json(__name__, _fits(own, runtime.store, group))):

        def load() -> None:
            load_from(compression, lambda: _archive(call, state), "the compressor's state")

        companion.resume(compression, load, "the compressor from what you load", fits=lambda: True)
    elif own:
        compression.load_state_dict(own)
    else:
        runtime.replace({}, {})
        reason = _NO_STATE if _stored(call) == [] else _NOT_SHARED
        runtime.note_fresh_start(reason, warn=_place()[0] == 0)
    return True


def _asker() -> tuple[str, Call]:
    library = sys.modules.get(_LIBRARY)
    askers = {(getattr(library, n).__module__, n): n for n in _ASKERS if hasattr(library, n)}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if asker := askers.get((frame.f_globals.get("__name__"), frame.f_code.co_name)):
            return asker, frame.f_locals
    return "", {}


def _loading_group(compression: Compressor, call: Call) -> Group | None:
    """The model's ranks, if they are known and all take part in this load."""
    if call["no_dist"] or not (connect := compression._runtime.connect):
        return None
    group, callers = connect(), sys.modules["torch.distributed"].get_world_size
    return group if group and group.size <= callers(call["process_group"]) else None


def _stored(call: Call) -> list[dict[str, str]] | None:
    """For each compressor that may be the one now loaded: our keys in rank order, as stored."""
    try:
        keys, entry = call["storage_reader"].read_metadata().state_dict_metadata, f"{call['key']}."
    except Exception:  # The library reports that itself, or has metadata for each rank.
        return None
    matches = sorted(filter(None, map(_STORED_KEY.fullmatch, keys)), key=lambda key: int(key[2]))
    within = [key for key in matches if key[1].startswith(entry)]
    stored: dict[tuple[str, str], dict[str, str]] = {}
    for key in within or (matches if call["planner"] else []):  # A planner may rename the entries.
        stored.setdefault((key[1], key[4]), {})[f"rank {key[2]} of {key[3]}"] = key[0]
    return list(stored.values())


def _place() -> tuple[int, int]:
    dist = sys.modules["torch.distributed"]
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _own_key() -> str:
    return "rank {} of {}".format(*_place())


def _fits(state: Mapping[str, Any] | None, store: Store, group: Group) -> bool:
    """Whether this state was saved at this rank's place, on a mesh that cuts the weights alike."""
    if state is None or tuple(state.get("shard", WHOLE)) != store.shard:
        return False
    place, described = (group.rank, group.size), None
    if sharding := store.sharding:
        place, described = (sharding.places[group.rank][0], sharding.replicas), sharding.describe()
    places = {(each["rank"], each["ranks"]) for each in state["tensors"].values() if each["ranks"]}
    return places <= {place} and state.get("sharding", described) == described


def _opened(box: bytes) -> dict[str, Any]:
    state: dict[str, Any] = sys.modules["torch"].load(io.BytesIO(box), weights_only=True)
    return state


def _read(reader: Any, metadata: Any, key: str) -> bytes:
    """One value of the checkpoint, with no other rank's help."""
    values, planner = {key: b""}, sys.modules[_LIBRARY].DefaultLoadPlanner()
    planner.set_up_planner(values, metadata, False)
    (plan,) = reader.prepare_global_plan([reader.prepare_local_plan(planner.create_local_plan())])
    reader.read_data(plan, planner).wait()
    return values[key]


def _archive(call: Call, loaded: Mapping[str, bytes]) -> IO[bytes]:
    """All ranks' states. The value that was `loaded` shows which stored compressor this one is."""
    if stored := _stored(call):
        reader = call["storage_reader"]
        read = functools.partial(_read, reader, reader.read_metadata())
        for keys in stored:
            if any(key in keys and read(keys[key]) == box for key, box in loaded.items()):
                return from_state_dicts(_states(read, list(keys.values())))
    raise FileNotFoundError(_NO_STATE)


def _states(read: Callable[[str], bytes], keys: list[str]) -> Iterator[dict[str, Any]]:
    for key in keys:
        state = _opened(read(key))
        shards = state.get("shard", WHOLE)[1]
        sizes = {tensor["ranks"] * shards for tensor in state["tensors"].values()}
        if sizes - {0, len(keys)} or (shards > 1 and "sharding" not in state):
            raise FileNotFoundError("the stored ranks' states do not make up one model's.")
        yield state
