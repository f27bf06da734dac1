"""`save` and `load`: all ranks' state in one file, which only rank 0 touches.

The file is a zip archive of JSON and raw float32, described in docs/formats.md. Whatever goes
wrong on one rank is raised on all, before any state changes.
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import seams
from .compressors import STATE_VERSION, Compressor
from .exchange import Collective, Solo, Transport
from .kernels.arrays import to_host
from .state import Merge, TensorState, in_place

_NAME = "hvd_compress.checkpoint"
_MANIFEST = "manifest.json"
_CHUNK = 1 << 26
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, json.JSONDecodeError)
_RAISED = {error.__name__: error for error in (FileNotFoundError, OSError, ValueError)}


def save(compression: Compressor, path: str | os.PathLike[str]) -> None:
    """Write every rank's state to `path` on rank 0. Call it on all ranks, between steps.

    The file appears whole or not at all, so a kill leaves the previous one.
    """
    with _connect(compression) as transport:
        if transport is not None:
            _save(compression, Path(path), transport)


def load(compression: Compressor, path: str | os.PathLike[str]) -> None:
    """Give each rank its state from `path` on rank 0. Call it on all ranks, between steps.

    On another number of ranks, each takes the pending mean residual and the mean momentum.
    """
    with _connect(compression) as transport, contextlib.ExitStack() as stack:
        if transport is not None:
            _load(compression, Path(path), transport, stack)


class _Outcome:
    """Holds a rank's first failure, so that it stays in step with the others until they hear."""

    def __init__(self, transport: Transport, doing: str) -> None:
        self._transport, self._doing = transport, doing
        self.failure: tuple[str, str] | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            kind = next(
                (n for n, known in _RAISED.items() if isinstance(error, known)), "ValueError"
            )
            damaged = isinstance(error, _DAMAGE) or not isinstance(error, (OSError, ValueError))
            text = f"it is truncated, damaged or not a checkpoint ({error!r})" if damaged else error
            self.failure = self.failure or (kind, str(text))

    def share(self, value: Any = None) -> Any:
        """Raise any rank's failure, or give rank 0's value."""
        everyone = self._transport.gather_json(f"{_NAME}.outcome", [self.failure, value])
        for rank, (failure, _) in enumerate(everyone):
            if failure:
                raise _RAISED[failure[0]](f"cannot {self._doing} (rank {rank}): {failure[1]}")
        return everyone[0][1]


@contextlib.contextmanager
def _connect(compression: Compressor) -> Iterator[Transport | None]:
    if not isinstance(compression, Compressor):
        raise TypeError(f"the first argument must be the compressor, not {compression!r}")
    transport = (compression._runtime.connect or seams.default_transport)()
    try:
        yield transport if transport is None or transport.size > 1 else Solo()
    finally:
        if transport is not None:
            transport.rest()


def _member(rank: int) -> str:
    return f"rank-{rank}.f32"


def _bytes_of(described: Mapping[str, Any]) -> int:
    return 4 * sum(sum(state["lengths"].values()) for state in described.values())


def _join(tensors: Mapping[str, TensorState]) -> np.ndarray:
    arrays = [to_host(array) for state in tensors.values() for _, array in state.items()]
    return np.concatenate([np.empty(0, np.float32), *arrays]).view(np.uint8)


def _split(described: Mapping[str, Any], data: np.ndarray) -> dict[str, TensorState]:
    values, at, tensors = data.view(np.float32), 0, {}
    for key, state in described.items():
        arrays = {}
        for name, length in state["lengths"].items():
            arrays[name], at = values[at : at + length], at + length
        tensors[key] = TensorState.restore(state, arrays)
    return tensors


def _move(transport: Transport, source: int, target: int, data: Any, size: int) -> Any:
    """Send `size` bytes from one rank to another. Only the target gets a result."""
    me = transport.rank
    if source == target:
        return data if me == target else None
    parts = [np.empty(0, np.uint8)]
    for at in range(0, size, _CHUNK):
        # A byte to itself keeps every rank's tensors from being empty.
        sends, receives = ([int(rank == me) for rank in range(transport.size)] for _ in range(2))
        outgoing = np.zeros(1, np.uint8)
        if me == source:
            sends[target] = min(_CHUNK, size - at)
            chunk = data[at : at + _CHUNK]
            outgoing = np.concatenate([outgoing, chunk] if me < target else [chunk, outgoing])
        if me == target:
            receives[source] = min(_CHUNK, size - at)
        got = transport.run(Collective("alltoall", _NAME, outgoing, (sends, receives)))
        parts.append(got[1:] if me < source else got[:-1])
    return np.concatenate(parts) if me == target else None


def _save(compression: Compressor, path: Path, transport: Transport) -> None:
    store, outcome = compression._runtime.store, _Outcome(transport, f"save {path}")
    described = {key: state.describe() for key, state in store.tensors.items()}
    ranks = transport.gather_json(f"{_NAME}.index", described)
    partial, archive = path.with_name(path.name + ".partial"), None
    if transport.rank == 0:
        with outcome.attempt():
            path.parent.mkdir(parents=True, exist_ok=True)
            archive = zipfile.ZipFile(partial, "w")
    outcome.share()
    try:
        for rank, theirs in enumerate(ranks):
            own = _join(store.tensors) if rank == transport.rank else None
            data = _move(transport, rank, 0, own, _bytes_of(theirs))
            if archive and not outcome.failure:
                with outcome.attempt():
                    archive.writestr(_member(rank), data.data)
        if archive and not outcome.failure:
            with outcome.attempt():
                manifest = {"version": STATE_VERSION, "config": compression.get_config()}
                manifest.update(decisions=store.decisions, ranks=ranks)
                archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
                archive.close()
                _sync(partial)
                partial.replace(path)
                _sync(path.parent)
    finally:
        if archive:
            with contextlib.suppress(OSError):  # The first failure is the one to report.
                archive.close()
            partial.unlink(missing_ok=True)
    outcome.share()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _load(
    compression: Compressor, path: Path, transport: Transport, stack: contextlib.ExitStack
) -> None:
    store, outcome = compression._runtime.store, _Outcome(transport, f"load {path}")
    plan: Any = None
    if transport.rank == 0:
        with outcome.attempt():
            archive = stack.enter_context(zipfile.ZipFile(path))
            manifest = json.loads(archive.read(_MANIFEST))
            compression._check_stored(manifest["version"], manifest["config"])
            reader = _Reader(archive, manifest["ranks"], transport.size)
            decisions = manifest["decisions"] if reader.merged is None else {}
            plan = {**manifest, "decisions": decisions, "ranks": reader.described}
    plan = outcome.share(plan)
    with outcome.attempt():
        compression._check_stored(plan["version"], plan["config"])
        store.check({key: tuple(s["shape"]) for key, s in plan["ranks"][transport.rank].items()})
    outcome.share()

    for rank, theirs in enumerate(plan["ranks"]):
        data = None
        if transport.rank == 0:
            data = np.zeros(_bytes_of(theirs), np.uint8)  # What is sent if reading fails.
            with outcome.attempt():
                data = reader.read(rank)
        data = _move(transport, 0, rank, data, _bytes_of(theirs))
        if rank == transport.rank:
            with outcome.attempt():
                tensors = _split(theirs, data)
    outcome.share()
    store.replace(tensors, plan["decisions"])


class _Reader:
    """Gives each of `ranks` ranks its stored state or, if those do not fit, the merged one."""

    def __init__(self, archive: zipfile.ZipFile, stored: list[Any], ranks: int) -> None:
        self._archive, self._stored = archive, stored
        by_key = {key: [theirs[key] for theirs in stored] for key in stored[0]}
        self.merged: np.ndarray | None = None
        self.described = stored
        if len(stored) != ranks or not all(in_place(states, ranks) for states in by_key.values()):
            self._merge({key: Merge(states) for key, states in by_key.items()}, ranks)

    def read(self, rank: int) -> np.ndarray:
        return self._read_stored(rank) if self.merged is None else self.merged

    def _read_stored(self, rank: int) -> np.ndarray:
        data = np.frombuffer(self._archive.read(_member(rank)), np.uint8)
        if len(data) != _bytes_of(self._stored[rank]):
            raise EOFError(f"{_member(rank)} has the wrong length")
        return data

    def _merge(self, merges: dict[str, Merge], ranks: int) -> None:
        sums: dict[str, dict[str, Any]] = {
            k: dict.fromkeys(m.lengths, 0) for k, m in merges.items()
        }
        for rank, theirs in enumerate(self._stored):
            for key, state in _split(theirs, self._read_stored(rank)).items():
                for name in sums[key]:
                    sums[key][name] += merges[key].share(rank, state, name)
        tensors = {key: merge.result(sums[key], 0, ranks) for key, merge in merges.items()}
        self.merged = _join(tensors)
        self.described = [
            {key: {**state.describe(), "rank": rank} for key, state in tensors.items()}
            for rank in range(ranks)
        ]
