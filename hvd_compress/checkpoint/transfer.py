"""Moves each rank's part of a checkpoint once, through a small buffer.

Whatever goes wrong on one rank is raised on all.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..exchange import ON_ALL_RANKS, check_at_checkpoint
from ..transport import newcomers
from ..transport.group import Collective, Group

_NAME = "hvd_compress.checkpoint"
_CHUNK_BYTES = 1 << 23
PATIENCE_SECONDS = 20.0
_RAISED = {
    error.__name__: error
    for error in (FileNotFoundError, OSError, MemoryError, RuntimeError, ValueError)
}


class Transfer(contextlib.ExitStack):
    """Holds a rank's first failure, so that it stays in step with the others until they hear."""

    def __init__(self, group: Group, verb: str, path: object) -> None:
        super().__init__()
        self.group, self._verb, self._path = group, verb, path
        self._failure: tuple[str, str] | None = None
        self._buffer = np.empty(0, np.uint8)

    def await_all(self) -> bool:
        """False on a worker that has just joined, which will get its state from the others.

        A rank that waits in another collective looks like a slow one, so this only warns of it.
        """
        text = f"hvd_compress.{self._verb} is still waiting for other ranks. {ON_ALL_RANKS}"
        reminder = threading.Timer(PATIENCE_SECONDS, warnings.warn, [text])
        try:
            if self.group.rank == 0:
                reminder.start()
            if newcomers.is_newcomer(self.group):
                return False
            check_at_checkpoint(self.group)
            return True
        finally:
            reminder.cancel()

    def attempt(self, work: Callable[..., Any], *arguments: object) -> Any:
        """The result of `work`, or None if it, or anything before it, has failed."""
        if self._failure:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            kind = next((name for name, known in _RAISED.items() if isinstance(error, known)), "")
            if self._verb == "load" and not kind:
                text = f"it is truncated, damaged or not a checkpoint ({error!r})"
            else:
                text = str(error) or repr(error)
            self._failure = kind or "ValueError", text
            return None

    def share(self, value: object = None) -> list[Any]:
        """Raise any rank's failure, or give every rank's value."""
        own = [self._verb, str(self._path), self._failure, value]
        everyone = self.group.gather_json(f"{_NAME}.outcome", own)
        verbs, (path, *_), failures, values = zip(*everyone)  # Only rank 0's path counts.
        for rank, verb in enumerate(verbs):
            if verb != verbs[0]:
                raise RuntimeError(
                    f"rank 0 called {verbs[0]}() while rank {rank} called {verb}(). "
                    "Make the same calls on all ranks."
                )
        for rank, failure in enumerate(failures):
            if failure:
                kind = _RAISED.get(failure[0], TypeError)
                raise kind(f"cannot {self._verb} {path} (rank {rank}): {failure[1]}")
        return list(values)

    def check(self, work: Callable[..., Any], *arguments: object) -> Any:
        """As `attempt`, for the caller's own arguments, which are no sign of a damaged file."""
        try:
            return work(*arguments)
        except (TypeError, ValueError) as error:
            self._failure = self._failure or (type(error).__name__, str(error))
            return None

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
