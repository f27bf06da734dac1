"""All that the engine needs from a framework: two collectives on bytes.

Sums are never left to the framework. Horovod's allreduce cannot sum bfloat16, sums float16 in
half precision, and adds in an order that depends on what it happened to fuse.
"""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..kernels import Array
from ..kernels.arrays import to_host

POLL_SECONDS = 1e-4
JOIN_REFUSAL = (
    "a rank has called hvd.join() while others still train, and Horovod cannot gather from it. "
    "Give every rank the same number of steps: a rank with no data may call step() without "
    "backward()."
)


@dataclasses.dataclass(eq=False)
class Collective:
    """An allgather of `data`, which is as long on every rank, or an alltoall of it.

    The engine starts the same object every step, so a transport may keep buffers in `cache`.
    """

    kind: str
    name: str
    data: Array
    #: For an uneven alltoall, the bytes to send to and to receive from each rank.
    splits: tuple[Sequence[int], Sequence[int]] | None = None
    #: For an allgather of int64 values: give zeros for a rank that has called `hvd.join()`.
    roll_call: bool = False
    cache: Any = None

    def addends(self, rank: int, ranks: int) -> np.ndarray:
        """Rows whose sum over the ranks is the roll call's result.

        Once a rank has joined, Horovod hangs in any gather that it has cached. Sums work.
        """
        rows = np.zeros((ranks, len(self.data)), np.uint8)
        rows[rank] = self.data
        return rows.view(np.int64)


class Transport:
    """The ranks of one process set, for as long as their membership lasts."""

    rank = 0
    size = 1
    local_size = 1
    #: Whether every rank must start its collectives in the same order.
    ordered = False
    #: Whether ranks may come and go, so that differing state is merged and not refused.
    elastic = False

    def start(self, collective: Collective) -> Any:
        """Begin without waiting, and give a handle."""
        raise NotImplementedError

    def done(self, handle: Any) -> bool:
        raise NotImplementedError

    def result(self, handle: Any) -> Array:
        """The flat bytes received by a handle that is done, in rank order and where `data` was."""
        raise NotImplementedError

    def idle(self, handles: Sequence[Any]) -> None:
        """Give up the core until one of these handles may be done."""
        time.sleep(POLL_SECONDS)

    def rest(self) -> None:
        """Release what was held for the collectives in flight."""

    def expired(self) -> bool:
        """Whether the framework was shut down or reset since this was made."""
        return False

    def run(self, collective: Collective) -> np.ndarray:
        """Start a collective and wait for it."""
        handle = self.start(collective)
        while not self.done(handle):
            self.idle([handle])
        return to_host(self.result(handle))

    def gather_json(self, name: str, value: Any) -> list[Any]:
        """Every rank's value."""
        text = json.dumps(value).encode()
        own = np.array([len(text)], np.int64).view(np.uint8)
        longest = self.run(Collective("allgather", f"{name}.size", own)).view(np.int64).max()
        padded = np.frombuffer(bytearray(text.ljust(longest)), np.uint8)
        rows = self.run(Collective("allgather", name, padded)).reshape(self.size, -1)
        return [json.loads(row.tobytes()) for row in rows]


class Solo(Transport):
    """One process with no framework."""

    def start(self, collective: Collective) -> Any:
        return collective.data

    def done(self, handle: Any) -> bool:
        return True

    def result(self, handle: Any) -> Array:
        return handle
