"""Names for the user's unnamed collectives.

Horovod numbers those from a counter that named operations advance too. Ranks start their buckets
at different moments, so the same `hvd.allreduce(loss)` would get different numbers, and hang.
"""

from __future__ import annotations

import collections
import functools
import inspect
from typing import Any

from horovod.torch import mpi_ops

from .. import seams
from .horovod_torch import generation

_OPERATIONS = (
    "allreduce", "grouped_allreduce", "allgather", "grouped_allgather", "broadcast", "alltoall",
    "reducescatter", "grouped_reducescatter",
)  # fmt: skip


class _Counter:
    """Counts for each process set, from zero after each `hvd.init()`."""

    def __init__(self) -> None:
        self._generation: object = None
        self._counts: collections.Counter[int] = collections.Counter()

    def next_name(self, process_set: int) -> str:
        if self._generation is not generation():
            self._generation = generation()
            self._counts.clear()
        self._counts[process_set] += 1
        return f"unnamed.{self._counts[process_set]}"


@functools.cache
def install() -> None:
    """Ranks must call this at the same point among their collectives."""
    counter = _Counter()
    for operation in _OPERATIONS:
        _name_calls(f"_{operation}_async", counter)


def _name_calls(function: str, counter: _Counter) -> None:
    replace = seams.wrap(mpi_ops, function, "name process_set")
    position = list(inspect.signature(getattr(mpi_ops, function)).parameters).index("name")

    @replace
    def named(original: seams.Original, *args: object, **kwargs: object) -> Any:
        if len(args) > position and args[position]:
            return original(*args, **kwargs)
        given = seams.arguments(original, *args, **kwargs)
        given["name"] = given["name"] or counter.next_name(given["process_set"].process_set_id)
        return original(**given)
