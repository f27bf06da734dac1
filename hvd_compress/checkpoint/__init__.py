"""`save` and `load`: all ranks' state in one file, which only rank 0 touches."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

from ..compressors import Compressor, require_compressor
from ..kernels.arrays import Arrays
from ..state import STATE_VERSION, Store, TensorState
from ..transport import signals
from ..transport.group import Group, Solo, default_group
from .archive import ArrayStream, Index, Place, Reader, Writer, data_bytes
from .files import as_path
from .reshard import Resharder
from .transfer import Transfer

#: Gives the file or the stream. Only rank 0 calls it.
Opener = Callable[[], Place]


def save(compression: Compressor, path: str | os.PathLike[str] | None) -> None:
    """Write every rank's state to rank 0's `path`. Call it on all ranks.

    The file appears whole or not at all, so a kill leaves the previous one. Under `local_steps`
    the hosts meet first, so save the weights afterwards.
    """
    _run(_save, "save", compression, path)


def load(compression: Compressor, path: str | os.PathLike[str] | None) -> None:
    """Give each rank its state from rank 0's `path`. Call it on all ranks, between steps.

    On another number of ranks, each takes the pending mean residual and the mean momentum.
    """
    _run(_load, "load", compression, path)


def save_to(compression: Compressor, stream: IO[bytes]) -> None:
    """As `save`, for a trainer that keeps the file within its own checkpoint."""
    _run(_save, "save", compression, "the compressor's state", lambda: stream)


def load_from(compression: Compressor, stream: Opener, name: str) -> None:
    _run(_load, "load", compression, name, stream)


def group_of(compression: object) -> Group | None:
    connect = compression._runtime.connect if isinstance(compression, Compressor) else None
    return (connect or default_group)()


def _run(
    work: Callable[[Compressor, Opener, Transfer], None],
    verb: str,
    compression: Compressor,
    name: Any,
    stream: Opener | None = None,
) -> None:
    """Without a `stream`, `name` is the path."""
    if (group := group_of(compression)) is None:  # This rank is outside the process set.
        return
    with signals.deferred(), Transfer(group if group.size > 1 else Solo(), verb, name) as transfer:
        transfer.callback(group.release)
        if not transfer.await_all():
            return
        transfer.check(require_compressor, compression)
        path: Any = transfer.check(as_path, name) if group.rank == 0 and not stream else None
        transfer.attempt(transfer.reserve)
        transfer.share()
        if work is _save and not stream:  # A trainer has already put its weights in the stream.
            compression.meet()
        work(compression, stream or (lambda: path), transfer)


def _save(compression: Compressor, place: Opener, transfer: Transfer) -> None:
    store, me, attempt = compression._runtime.store, transfer.group.rank, transfer.attempt
    states = attempt(compression._whole_states) or {}
    index = {key: state.describe() for key, state in states.items()}
    text = json.dumps(index).encode()
    own = ArrayStream(states.values(), index)
    writer = attempt(lambda: transfer.enter_context(Writer(place()))) if me == 0 else None
    indices = []
    for rank, (text_bytes, size) in enumerate(transfer.share([len(text), data_bytes(index)])):
        indices.append(io.BytesIO())
        transfer.move(rank, 0, text_bytes, io.BytesIO(text), indices[-1])
        transfer.move(rank, 0, size, own, writer and attempt(writer.next_rank, rank))
    decisions = transfer.share(store.decisions) if store.sharding else None

    def finish(writer: Writer) -> None:
        ranks = [json.loads(theirs.getvalue()) for theirs in indices]
        manifest = {"version": STATE_VERSION, "config": compression.get_config()}
        if store.sharding:
            manifest["sharding"] = {**store.sharding.describe(), "decisions": decisions}
        writer.finish({**manifest, "decisions": store.decisions, "ranks": ranks})

    transfer.share()  # A rank that has failed sent rubbish, which must not replace the old file.
    if me == 0:
        attempt(finish, writer)
    transfer.share()


def _load(compression: Compressor, place: Opener, transfer: Transfer) -> None:
    store, group, attempt = compression._runtime.store, transfer.group, transfer.attempt

    def open_file() -> tuple[Resharder, list[bytes]]:
        """With what each rank must know before its values come."""
        reader = _reader_for(compression, transfer.enter_context(Reader(place())))
        manifest = reader.manifest
        compression._check_stored(manifest["version"], manifest["config"], manifest["decisions"])
        indices = reader.indices(group.size)
        head = manifest["version"], manifest["config"]
        parts = [[*head, reader.decisions(rank), index] for rank, index in enumerate(indices)]
        return reader, [json.dumps(part).encode() for part in parts]

    reader, texts = (attempt(open_file) if group.rank == 0 else None) or (None, [b""] * group.size)
    longest, received = transfer.share(max(map(len, texts)))[0], io.BytesIO()
    for rank, text in enumerate(texts):
        transfer.move(0, rank, longest, io.BytesIO(text.ljust(longest)), received)

    def prepare() -> tuple[Index, dict[str, TensorState], dict[str, str], Any]:
        version, config, decisions, index = json.loads(received.getvalue())
        compression._check_stored(version, config, decisions)
        keys = store.check({key: tuple(state["shape"]) for key, state in index.items()}, version)
        return index, _make_room(store, index, keys), keys, decisions

    index, states, keys, decisions = attempt(prepare) or ({}, {}, {}, {})
    sizes = transfer.share(data_bytes(index))

    # The file is sound and fits on every rank, so its values can go straight into the arrays.
    compression._runtime.abort_work()
    with _cleared_on_failure(store):
        for rank in chain(*store.sharding.holders()) if store.sharding else range(group.size):
            source = reader and attempt(reader.open, rank, states)
            transfer.move(0, rank, sizes[rank], source, ArrayStream(states.values(), index))
        transfer.share()
    compression._runtime.replace({keys[key]: state for key, state in states.items()}, decisions)


def _reader_for(compression: Compressor, reader: Reader) -> Resharder:
    runtime = compression._runtime
    if "sharding" in reader.manifest and runtime.connect is None:
        raise ValueError(
            "it is the state of a sharded model, and this compressor has no model to fit it to. "
            "Call attach first, and then load."
        )
    return Resharder(reader, runtime.store.sharding)


def _make_room(store: Store, index: Index, keys: dict[str, str]) -> dict[str, TensorState]:
    """States as described, in the arrays that the store already has wherever those fit."""
    arrays: dict[str, dict[str, Any]] = {key: {} for key in index}
    lacking = []
    for key, described in index.items():
        held = dict(store.tensors[keys[key]].items()) if keys[key] in store.tensors else {}
        for name, length in described["lengths"].items():
            if name in held and len(held[name]) == length:
                arrays[key][name] = held[name]
            else:
                lacking.append((key, name, length))
    for (key, name, _), array in zip(lacking, Arrays().arena([n for _, _, n in lacking])):
        arrays[key][name] = array
    return {key: TensorState.restore(index[key], arrays[key]) for key in index}


@contextlib.contextmanager
def _cleared_on_failure(store: Store) -> Iterator[None]:
    """State that was overwritten in part must not be trained with."""
    try:
        yield
    except BaseException:
        store.replace({}, {})
        raise
