"""The seam that lets a compressor be part of `hvd.elastic` state, in both frameworks.

Horovod would broadcast rank 0's copy of the compressor. Here each rank commits and restores its
own state, and the handshake after a reset merges the states of the ranks that are left.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from horovod.common.elastic import ObjectState

from .. import seams
from ..compressors import Compressor
from ..state import read_snapshot


def install() -> None:
    @seams.wrap(ObjectState, "__init__", "bcast_object get_rank kwargs")
    def initialise(
        original: seams.Original, state: ObjectState, *args: object, **kwargs: object
    ) -> None:
        ours = {name: value for name, value in kwargs.items() if isinstance(value, Compressor)}
        original(state, *args, **{k: v for k, v in kwargs.items() if k not in ours})
        vars(state).update(ours)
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


def _holders(state: ObjectState) -> Iterator[Any]:
    """The compressors in `state`, and what front ends have attached to its optimizers."""
    for value in vars(state).values():
        attached = getattr(getattr(value, "inner_optimizer", value), "_hvd_compress", None)
        if isinstance(value, Compressor) or hasattr(attached, "compression"):
            yield attached or value


def _commit(state: ObjectState) -> None:
    compressors = {getattr(holder, "compression", holder) for holder in _holders(state)}
    vars(state)["_hvd_compress_commits"] = [(c._runtime, c._state()) for c in compressors]
