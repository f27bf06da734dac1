"""`save` and `load`: all ranks' state in one file, which only rank 0 touches.

Whatever goes wrong on one rank is raised on all. Each rank's part of the file crosses the network
once, through a small buffer.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..compressors import Compressor, state_version
from ..kernels.arrays import Arrays
from ..state import Store, TensorState
from ..transport import signals
from ..transport.group import Collective, Group, Solo, default_group
from .archive import ArrayStream, Index, Place, Reader, Writer, data_bytes
from .reshard import ShardReader

_NAME = "hvd_compress.checkpoint"
_CHUNK_BYTES = 1 << 23
_RAISED = {
    error.__name__: error
    for error in (FileNotFoundError, OSError, MemoryError, RuntimeError, ValueError)
}


def save(compression: Compressor, path: str | os.PathLike[str]) -> None:
    """Write every rank's state to `path` on rank 0. Call it on all ranks, between steps.

    The file appears whole or not at all, so a kill leaves the previous one.
    """
    _run(_save, "save", compression, Path(path), path)


def load(compression: Compressor, path: str | os.PathLike[str]) -> None:
    """Give each rank its state from `path` on rank 0. Call it on all ranks, between steps.

    On another number of ranks, each takes the pending mean residual and the mean momentum.
    """
    _run(_load, "load", compression, Path(path), path)


def save_to(compression: Compressor, stream: IO[bytes]) -> None:
    """As `save`, for a trainer that keeps the file within its own checkpoint."""
    _run(_save, "save", compression, stream, "the compressor's state")


def load_from(compression: Compressor, stream: IO[bytes], name: object) -> None:
    _run(_load, "load", compression, stream, f"the compressor's state in {name}")


class _Transfer(contextlib.ExitStack):
    """Holds a rank's first failure, so that it stays in step with the others until they hear."""

    def __init__(self, group: Group, verb: str, path: object) -> None:
        super().__init__()
        self.group, self._verb, self._path = group, verb, path
        self._failure: tuple[str, str] | None = None
        self._buffer = np.empty(0, np.uint8)

    def attempt(self, work: Callable[..., Any], *arguments: object) -> Any:
        """The result of `work`, or None if it, or anything before it, has failed."""
        if self._failure:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            kind = next((name for name, known in _RAISED.items() if isinstance(error, known)), "")
            if self._verb == "load" and (not kind or isinstance(error, json.JSONDecodeError)):
                text = f"it is truncated, damaged or not a checkpoint ({error!r})"
            else:
                text = str(error) or repr(error)
            self._failure = kind or "ValueError", text
            return None

    def share(self, value: object = None) -> list[Any]:
        """Raise any rank's failure, or give every rank's value."""
        everyone = self.group.gather_json(f"{_NAME}.outcome", [self._verb, self._failure, value])
        for rank, (verb, _, _) in enumerate(everyone):
            if verb != everyone[0][0]:
                raise RuntimeError(
                    f"rank 0 called {everyone[0][0]}() while rank {rank} called {verb}(). "
                    "Make the same calls on all ranks."
                )
        for rank, (verb, failure, _) in enumerate(everyone):
            if failure:
                raise _RAISED[failure[0]](f"cannot {verb} {self._path} (rank {rank}): {failure[1]}")
        return [value for _, _, value in everyone]

    def reserve(self) -> None:
        """Take the memory that `move` needs, while a failure to get it can still be shared."""
        self._buffer = np.zeros(_CHUNK_BYTES + 8, np.uint8)

    def move(self, source: int, target: int, size: int, reader: Any, writer: Any) -> None:
        """Send `size` bytes from a stream on one rank to a stream on another, or the same."""
        group, me = self.group, self.group.rank
        for at in range(0, size, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - at)
            chunk = self._buffer[4 : 4 + length]
            if me == source:
                self.attempt(lambda chunk: reader.readinto(chunk.data), chunk)
            if source != target:
                # Four bytes to itself keep every rank's tensors from being empty.
                sends, receives = ([4 * (r == me) for r in range(group.size)] for _ in range(2))
                sends[target] += length * (me == source)
                receives[source] += length * (me == target)
                outgoing = self._buffer[4 * (me > target) :][: sum(sends)]
                got = group.run(Collective(group, "alltoall", _NAME, outgoing, (sends, receives)))
                chunk = got[4 * (me < source) :][:length]
            if me == target:
                self.attempt(lambda chunk: writer.write(chunk.data), chunk)


def _run(
    work: Callable[[Compressor, Place, _Transfer], None],
    verb: str,
    compression: Compressor,
    place: Place,
    name: object,
) -> None:
    if not isinstance(compression, Compressor):
        raise TypeError(f"the first argument must be the compressor, not {compression!r}")
    group = (compression._runtime.connect or default_group)()
    if group is None:  # This rank is outside the compressor's process set.
        return
    with signals.deferred(), _Transfer(group if group.size > 1 else Solo(), verb, name) as transfer:
        transfer.callback(group.release)
        transfer.attempt(transfer.reserve)
        work(compression, place, transfer)


def _save(compression: Compressor, place: Place, transfer: _Transfer) -> None:
    store, me, attempt = compression._runtime.store, transfer.group.rank, transfer.attempt
    attempt(store.require_whole)
    index = {key: state.describe() for key, state in store.tensors.items()}
    text = json.dumps(index).encode()
    own = ArrayStream(store.tensors.values(), index)
    writer = attempt(lambda: transfer.enter_context(Writer(place))) if me == 0 else None
    indices = []
    for rank, (text_bytes, size) in enumerate(transfer.share([len(text), data_bytes(index)])):
        indices.append(io.BytesIO())
        transfer.move(rank, 0, text_bytes, io.BytesIO(text), indices[-1])
        transfer.move(rank, 0, size, own, writer and attempt(writer.next_rank, rank))
    decisions = transfer.share(store.decisions) if store.sharding else None

    def finish(writer: Writer) -> None:
        ranks = [json.loads(theirs.getvalue()) for theirs in indices]
        states = (state for theirs in ranks for state in theirs.values())
        version = state_version(states, store.sharding is not None)
        manifest = {"version": version, "config": compression.get_config()}
        if store.sharding:
            manifest["sharding"] = {**store.sharding.describe(), "decisions": decisions}
        writer.finish({**manifest, "decisions": store.decisions, "ranks": ranks})

    transfer.share()  # A rank that has failed sent rubbish, which must not replace the old file.
    if me == 0:
        attempt(finish, writer)
    transfer.share()


def _load(compression: Compressor, place: Place, transfer: _Transfer) -> None:
    store, group, attempt = compression._runtime.store, transfer.group, transfer.attempt

    def open_file() -> tuple[Reader | ShardReader, list[bytes]]:
        """With what each rank must know before its values come."""
        reader = _reader_for(compression, transfer.enter_context(zipfile.ZipFile(place)))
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
        keys = store.check({key: tuple(state["shape"]) for key, state in index.items()})
        return index, _make_room(store, index, keys), keys, decisions

    index, states, keys, decisions = attempt(prepare) or ({}, {}, {}, {})
    sizes = transfer.share(data_bytes(index))

    # The file is sound and fits on every rank, so its values can go straight into the arrays.
    with _cleared_on_failure(store):
        if reader and reader.merges is not None:
            attempt(reader.merge_into, states)
        for rank in chain(*store.sharding.holders()) if store.sharding else range(group.size):
            source = ArrayStream(states.values(), index)
            if reader and reader.merges is None:
                source = attempt(reader.open, rank)
            transfer.move(0, rank, sizes[rank], source, ArrayStream(states.values(), index))
        transfer.share()
    store.replace({keys[key]: state for key, state in states.items()}, decisions)


def _reader_for(compression: Compressor, archive: zipfile.ZipFile) -> Reader | ShardReader:
    reader, runtime = Reader(archive), compression._runtime
    if "sharding" not in reader.manifest and runtime.store.sharding is None:
        return reader
    if runtime.connect is None:
        raise ValueError(
            "it is the state of a sharded model, and this compressor has no model to fit it to. "
            "Call attach first, and then load."
        )
    return ShardReader(reader, runtime.store.sharding)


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
    store.abort_steps()
    try:
        yield
    except BaseException:
        store.replace({}, {})
        raise
