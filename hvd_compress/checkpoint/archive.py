"""The checkpoint file: a zip archive of JSON and raw float32, described in docs/formats.md.

It is written and read as a stream, so neither needs a second copy of the state.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Union

import numpy as np

from ..kernels import Array
from ..kernels.arrays import beside, to_host
from ..state.store import Description, TensorState, read_snapshot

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
        self._place = self._partial = place
        if isinstance(place, Path):
            self._partial = place.with_name(place.name + ".partial")
            place.parent.mkdir(parents=True, exist_ok=True)
        self._archive = zipfile.ZipFile(self._partial, "w")
        self._member: IO[bytes] | None = None

    def next_rank(self, rank: int) -> IO[bytes]:
        self._close_member()
        self._member = self._archive.open(_member(rank), "w", force_zip64=True)
        return self._member

    def finish(self, manifest: Mapping[str, Any]) -> None:
        self._close_member()
        self._archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        self._archive.close()
        if isinstance(self._partial, Path) and isinstance(self._place, Path):
            _sync(self._partial)
            self._partial.replace(self._place)
            _sync(self._place.parent)

    def __exit__(self, *failure: object) -> None:
        for close in (self._close_member, self._archive.close):
            with contextlib.suppress(OSError, ValueError):  # Only the first failure is reported.
                close()
        if isinstance(self._partial, Path):
            self._partial.unlink(missing_ok=True)

    def _close_member(self) -> None:
        member, self._member = self._member, None
        if member:
            member.close()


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


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest: dict[str, Any] = json.loads(archive.read(_MANIFEST))

    def check(self) -> None:
        for rank, index in enumerate(self.manifest["ranks"]):
            for state in index.values():
                TensorState.check(state)
            if self._archive.getinfo(_member(rank)).file_size != data_bytes(index):
                raise EOFError(f"{_member(rank)} has the wrong length")
            with self.open(rank) as member:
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
