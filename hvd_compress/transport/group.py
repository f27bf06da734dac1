"""A group of ranks, which is all that the core needs from a framework: two collectives on bytes.

Sums are never left to the framework. Horovod's allreduce cannot sum bfloat16, sums float16 in
half precision, and adds in an order that depends on what it happened to fuse.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib
import json
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..kernels import Array
from ..kernels.arrays import to_host
from .topology import Topology, host_name

T = TypeVar("T")
#: Each kind of group has its own kind of handle.
Handle = Any

#: For each framework, the module here that connects its ranks.
_TRANSPORTS = {
    "horovod.torch": ".horovod_torch",
    "horovod.tensorflow": ".horovod_tensorflow",
    "torch.distributed": ".torch_distributed",
}
JOIN_REFUSAL = (
    "a rank has called hvd.join() while others still train, and Horovod cannot gather from it. "
    "Give every rank the same number of steps: a rank with no data may call step() without "
    "backward()."
)


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") != "0"


@dataclasses.dataclass(eq=False)
class Collective:
    """An allgather of `data`, which is as long on every rank, or an alltoall of it.

    The core starts the same object every step, so a group may keep buffers in `cache`.
    """

    group: Group
    kind: str
    name: str
    data: Array
    #: For an uneven alltoall, the bytes to send to and to receive from each rank.
    splits: tuple[list[int], list[int]] | None = None
    #: With splits: each rank that is sent anything gets all of `data`.
    same: bool = False
    #: Whether the room for what it receives may be kept from step to step.
    lasting: bool = True
    #: For an allgather of int64 values: give zeros for a rank that has called `hvd.join()`.
    roll_call: bool = False
    cache: Any = None

    @property
    def bytes_sent(self) -> float:
        """What leaves this rank, if the splits are even."""
        ranks = self.group.size
        return len(self.data) * (ranks - 1) / (1 if self.kind == "allgather" else ranks)

    @property
    def bytes_received(self) -> int:
        if self.splits:
            return sum(self.splits[1])
        return len(self.data) * (self.group.size if self.kind == "allgather" else 1)

    @functools.cached_property
    def messages(self) -> tuple[dict[int, slice], dict[int, slice]]:
        """By rank, what is sent of `data` and where what is received goes. None is empty."""
        ranks = self.group.size
        sends, receives = self.splits or 2 * ([self.bytes_received // ranks] * ranks,)
        return _spans(sends, self.same or self.kind == "allgather"), _spans(receives, False)

    def spread(self) -> Array:
        """`data` as a framework's own collective takes it, with a copy for each receiver."""
        data, copies = self.data, len(self.messages[0]) if self.same else 1
        if copies == 1:
            return data
        return np.tile(data, copies) if isinstance(data, np.ndarray) else data.repeat(copies)

    def addends(self) -> np.ndarray:
        """Rows whose sum over the ranks is the roll call's result.

        Once a rank has joined, Horovod hangs in any gather that it has cached. Sums work.
        """
        rows = np.zeros((self.group.size, len(self.data)), np.uint8)
        rows[self.group.rank] = self.data
        return rows.view(np.int64)


def _spans(sizes: Sequence[int], same: bool) -> dict[int, slice]:
    starts = [0] * len(sizes) if same else np.cumsum([0, *sizes]).tolist()
    return {rank: slice(at, at + n) for rank, (at, n) in enumerate(zip(starts, sizes)) if n}


def splits_of(
    group: Group, sends: Mapping[int, int], receives: Mapping[int, int]
) -> tuple[list[int], list[int]]:
    """The splits of an alltoall in which only these ranks are peers."""
    ranks = range(group.size)
    return [sends.get(rank, 0) for rank in ranks], [receives.get(rank, 0) for rank in ranks]


#: An exchange yields each collective that it needs, is sent the bytes received, and returns a T.
Rounds = Generator[Collective, Array, T]


class Progress(enum.Enum):
    """How an exchange gets from one round to the next."""

    #: A thread waits for each round, and starts the next.
    THREAD = enum.auto()
    #: `result` does not hold up the host, so all rounds are queued at once.
    QUEUE = enum.auto()
    #: Only the caller may start collectives, so later rounds start when it waits.
    CALLER = enum.auto()


class Group:
    """The ranks of one process set, for as long as their membership lasts."""

    rank = 0
    size = 1
    local_size = 1
    #: Whether every rank must start its collectives in the same order.
    ordered = False
    #: Whether it sends messages from rank to rank, so that an empty split costs nothing.
    names_peers = False
    progress = Progress.THREAD
    #: Whether the bytes cross a real link, which is worth timing.
    has_link = False
    #: Whether ranks may come and go, so that differing state is merged and not refused.
    elastic = False
    #: Why payloads on the model's device go through host memory, if they do.
    detour = ""
    #: The number of this rank's fast group, if the front end has found those among more ranks.
    fast_group: int | None = None
    #: That of the last exchange made. A roll call goes by it, to meet one that is in a step.
    topology: Topology | None = None

    def host(self) -> str:
        """A name that the ranks of one host share."""
        return host_name() if self.fast_group is None else str(self.fast_group)

    def for_steps(self, data: Array) -> Group:
        """The same ranks, for the steps of an exchange whose payloads are where `data` is."""
        return self

    def expect(self, collectives: Sequence[Collective], codec: str) -> None:
        """A step begins, and will start each of these once. Ranks with one codec list the same."""

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Within this, what is queued for a device does not hold up the caller's own work."""
        return contextlib.nullcontext()

    def start(self, collective: Collective) -> Handle:
        """Begin without waiting, and give a handle."""
        raise NotImplementedError

    def start_together(self, collectives: Sequence[Collective]) -> list[Handle]:
        """Begin these so that none waits for another, as far as the framework allows."""
        return list(map(self.start, collectives))

    def result(self, handle: Handle) -> Array:
        """Wait for the flat bytes received, which are in rank order and where `data` was."""
        raise NotImplementedError

    def release(self) -> None:
        """Release what was held for the collectives in flight."""

    def expired(self) -> bool:
        """Whether the framework was shut down or reset since this was made."""
        return False

    def run(self, collective: Collective) -> np.ndarray:
        """Start a collective and wait for it."""
        return to_host(self.result(self.start(collective)))

    def gather_json(self, name: str, value: Any) -> list[Any]:
        """Every rank's value."""
        text = json.dumps(value).encode()
        own = np.array([len(text)], np.int64).view(np.uint8)
        longest = self.run(Collective(self, "allgather", f"{name}.size", own)).view(np.int64).max()
        padded = np.frombuffer(bytearray(text.ljust(longest)), np.uint8)
        rows = self.run(Collective(self, "allgather", name, padded)).reshape(self.size, -1)
        return [json.loads(row.tobytes()) for row in rows]


class Solo(Group):
    """One process with no framework."""

    progress = Progress.QUEUE

    def start(self, collective: Collective) -> Handle:
        return collective.data

    def result(self, handle: Array) -> Array:
        return handle


def is_running(framework: str) -> bool:
    return bool(getattr(sys.modules.get(framework), "is_initialized", bool)())


def default_group() -> Group | None:
    """All ranks of whichever framework is running, for a compressor not yet given to one."""
    module = next((_TRANSPORTS[name] for name in _TRANSPORTS if is_running(name)), None)
    return importlib.import_module(module, __package__).connect() if module else Solo()


def complete(rounds: Rounds[T]) -> T:
    """Run an exchange in host memory to its end, waiting for each round."""
    try:
        collective = next(rounds)
        while True:
            collective = rounds.send(collective.group.run(collective))
    except StopIteration as end:
        result: T = end.value
        return result
