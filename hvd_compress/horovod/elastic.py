"""The seam that lets a compressor be part of `hvd.elastic` state, in both frameworks.

Horovod would broadcast rank 0's copy of the compressor. Here each rank commits and restores its
own state, and the handshake after a reset merges the states of the ranks that are left.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from horovod.common.elastic import ObjectState
from horovod.common.exceptions import HostsUpdatedInterrupt

from .. import seams
from ..compressors import Compressor
from ..exchange import handshake
from ..state import read_snapshot
from ..transport import newcomers


def install(module: ModuleType) -> None:
    @seams.wrap(ObjectState, "__init__", "bcast_object get_rank kwargs")
    def initialise(
        original: seams.Original, state: ObjectState, *args: object, **kwargs: object
    ) -> None:
        ours = {name: value for name, value in kwargs.items() if isinstance(value, Compressor)}
        original(state, *args, **{k: v for k, v in kwargs.items() if k not in ours})
        # Each kind of state starts its `sync` with collectives of its own, and ours must be first.
        vars(state).update(ours, sync=functools.partial(_admit_and_sync, state))
        _commit(state)

    @seams.wrap(ObjectState, "save", "self")
    def save(original: seams.Original, state: ObjectState) -> None:
        original(state)
        _commit(state)

    @seams.wrap(ObjectState, "restore", "self")
    def restore(original: seams.Original, state: ObjectState) -> None:
        original(state)
        for runtime, snapshot in vars(state).get("_hvd_compress_commits", ()):
            runtime.replace(read_snapshot(snapshot), snapshot["decisions"])

    @seams.wrap(ObjectState, "sync", "self")
    def sync(original: seams.Original, state: ObjectState) -> None:
        original(state)
        for holder in _holders(state):
            if not isinstance(holder, Compressor):
                holder.reset()

    @seams.wrap(ObjectState, "check_host_updates", "self")
    def check_host_updates(original: seams.Original, state: ObjectState) -> None:
        """All ranks hear of a change together, so one that must leave can hand its state over."""
        try:
            original(state)
        except HostsUpdatedInterrupt:
            for compression in _compressors(state):
                compression._undecided.conclude()
                if (connect := compression._runtime.connect) and (group := connect()):
                    handshake.pool_state(compression._runtime, group)
            raise


def _admit_and_sync(state: ObjectState) -> None:
    newcomers.admit()
    type(state).sync(state)


def _holders(state: ObjectState) -> Iterator[Any]:
    """The compressors in `state`, and what front ends have attached to its optimizers."""
    for value in vars(state).values():
        attached = getattr(getattr(value, "inner_optimizer", value), "_hvd_compress", None)
        if isinstance(value, Compressor) or hasattr(attached, "compression"):
            yield attached or value


def _compressors(state: ObjectState) -> list[Compressor]:
    return list(dict.fromkeys(getattr(each, "compression", each) for each in _holders(state)))


def _commit(state: ObjectState) -> None:
    commits = [(each._runtime, each._state(marked=False)) for each in _compressors(state)]
    vars(state)["_hvd_compress_commits"] = commits
