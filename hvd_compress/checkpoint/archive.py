"""The checkpoint file: a zip archive of JSON and raw float32, described in docs/formats.md.

It is written and read as a stream, so neither needs a second copy of the state.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Union

import numpy as np

from ..kernels import Array
from ..kernels.arrays import beside, to_host
from ..state.store import Description, Store, TensorState, read_snapshot
from .files import replacing

#: One rank's tensors by name, in the order of their arrays in the file.
Index = Mapping[str, Description]
#: A file, or a stream that is or becomes a part of another checkpoint.
Place = Union[Path, IO[bytes]]
_MANIFEST = "manifest.json"
_READ_BYTES = 1 << 22


def data_bytes(index: Index) -> int:
    return 4 * sum(sum(state["lengths"].values()) for state in index.values())


class ArrayStream(io.RawIOBase):
    """Reads or overwrites the arrays of these states as one stream, a whole value at a time."""

    def __init__(self, states: Iterable[TensorState], index: Index) -> None:
        named = [dict(state.items()) for state in states]
        self._arrays = [own[name] for own, s in zip(named, index.values()) for name in s["lengths"]]
        self._arrays.reverse()

    def readinto(self, buffer: Any) -> int:
        for part, array in self._pair(buffer):
            part[:] = to_host(array)
        return len(buffer)

    def write(self, buffer: Any) -> int:
        for part, array in self._pair(buffer):
            array[:] = beside(array, part)
        return len(buffer)

    def _pair(self, buffer: Any) -> Iterable[tuple[np.ndarray, Array]]:
        values = np.frombuffer(buffer, np.float32)
        while len(values):
            array = self._arrays.pop()
            count = min(len(array), len(values))
            if count < len(array):
                self._arrays.append(array[count:])
            yield values[:count], array[:count]
            values = values[count:]


class Writer(contextlib.AbstractContextManager["Writer"]):
    """The file takes its name in `finish`, so it appears whole or not at all."""

    def __init__(self, place: Place) -> None:
        with contextlib.ExitStack() as stack:
            if isinstance(place, Path):
                place = stack.enter_context(replacing(place))
            self._archive = zipfile.ZipFile(place, "w")
            self._file = stack.pop_all()
        self._member: IO[bytes] | None = None

    def next_rank(self, rank: int) -> IO[bytes]:
        self._close_member()
        self._member = self._archive.open(_member(rank), "w", force_zip64=True)
        return self._member

    def finish(self, manifest: Mapping[str, Any]) -> None:
        self._close_member()
        self._archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        self._archive.close()
        self._file.close()

    def __exit__(self, *failure: object) -> None:
        for close in (self._close_member, self._archive.close):
            with contextlib.suppress(OSError, ValueError):  # Only the first failure is reported.
                close()
        self._file.__exit__(EOFError, EOFError(), None)  # This drops a file that is not finished.

    def _close_member(self) -> None:
        member, self._member = self._member, None
        if member:
            member.close()


def with_sharding(state: dict[str, Any], store: Store) -> dict[str, Any]:
    """A rank's `state_dict()`, with what it takes to put the ranks' shards together."""
    return {**state, "sharding": store.sharding.describe()} if store.sharding else state


def from_state_dicts(states: Iterable[Mapping[str, Any]]) -> IO[bytes]:
    """The archive of every rank's `state_dict()`, each with its model's `sharding`, if any."""
    ranks, decisions, manifest = [], [], {}
    with Writer(stream := io.BytesIO()) as writer:
        for rank, state in enumerate(states):
            member, index = writer.next_rank(rank), {}
            for key, tensor in read_snapshot(state).items():
                index[key] = tensor.describe()
                member.writelines(array.data for _, array in tensor.items())
            ranks.append(index)
            decisions.append(state["decisions"])
            manifest = {name: state[name] for name in ("version", "config", "decisions")}
            if "sharding" in state:
                manifest["sharding"] = {**state["sharding"], "decisions": decisions}
        writer.finish({**manifest, "ranks": ranks})
    return stream


class Reader(contextlib.AbstractContextManager["Reader"]):
    def __init__(self, place: Place) -> None:
        with _reading():
            self._archive = zipfile.ZipFile(place)
            self.manifest: dict[str, Any] = json.loads(self._archive.read(_MANIFEST))

    def __exit__(self, *failure: object) -> None:
        self._archive.close()

    def check(self) -> None:
        for rank, index in enumerate(self.manifest["ranks"]):
            for state in index.values():
                TensorState.check(state)
            if self._archive.getinfo(_member(rank)).file_size != data_bytes(index):
                raise EOFError(f"{_member(rank)} has the wrong length")
            with _reading(), self.open(rank) as member:
                while member.read(_READ_BYTES):  # Its checksum is compared at its end.
                    pass

    def open(self, rank: int) -> IO[bytes]:
        return self._archive.open(_member(rank))

    def states(self, rank: int) -> Iterator[tuple[str, TensorState]]:
        """A stored rank's tensors, read one at a time."""
        with self.open(rank) as member:
            for key, described in self.manifest["ranks"][rank].items():
                arrays = {
                    name: np.frombuffer(member.read(4 * length), np.float32)
                    for name, length in described["lengths"].items()
                }
                yield key, TensorState.restore(described, arrays)


def _member(rank: int) -> str:
    return f"rank-{rank}.f32"


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """`zipfile` reports damage with errors of many kinds, among them a seek before the start."""
    try:
        yield
    except Exception as error:
        outside = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if outside or isinstance(error, MemoryError):
            raise
        raise zipfile.BadZipFile(str(error)) from error
