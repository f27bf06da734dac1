"""Times the slow link once, so that `stats()` can say what dense gradients would have cost.

The steps themselves cannot tell. Their messages are short, and overlap with the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from ..kernels import Kernels
from ..kernels.arrays import to_host
from ..stats.link import BURST_BYTES, BURST_SECONDS, Link
from .group import Collective, Group

_NAME = "hvd_compress.link"
_FIRST_BYTES, _MOST_BYTES = 1 << 15, 1 << 23
# A transfer is long enough once it outlasts a burst by more trips than TCP's slow start can add.
_LONG_TRIPS = 4
# TCP may stay too slow for seconds after a hitch. So the quicker of two directions sets the highest
# speed, unless they differ by this factor.
_UNEQUAL = 4

_Hosts = Sequence[Sequence[int]]


def is_due(known: Link | None, dense_bytes: int) -> bool:
    """A link that was timed for a few small tensors is timed again for at least twice the bytes."""
    return known is None or (not known.sustained and dense_bytes >= 8 * known.size)


def measure(group: Group, kernels: Kernels, hosts: _Hosts, dense_bytes: int) -> Link:
    """Each host sends the next at most `dense_bytes`. The result is equal on all ranks."""
    # Between two hosts a ring would use each connection in both directions. Gloo's go-ahead for
    # one then queues behind the other's data, which may double the time. So they take turns.
    turns = [(1, 0), (0, 1)] if len(hosts) == 2 else [(1,) * group.size]
    if len(hosts) == 1:
        hosts = [[rank] for rank in hosts[0]]

    def ring(sizes: Sequence[int]) -> _Ring:
        return _Ring(group, kernels, hosts, sizes)

    (nothing := ring([0] * len(hosts))).run()  # This opens connections and aligns the ranks.
    trip, links = nothing.time(2)[0], []
    long, largest = BURST_SECONDS + _LONG_TRIPS * trip, min(dense_bytes, _MOST_BYTES) // 4
    # Three transfers of each size add up to four of the largest.
    sizes = [largest >> shift for shift in (6, 4, 2) if largest >> shift >= _FIRST_BYTES]
    for turn in turns:
        for size in (*sizes, max(largest, 1)):
            # The first transfer of a size widens TCP's window and touches the buffers.
            transfer = ring([size * sends for sends in turn])
            if transfer.time(1)[0] > long or size >= largest:
                quick, slow = transfer.time(2)
                if quick > long:
                    break
        sustained = quick > long or 4 * size >= BURST_BYTES
        links.append(Link(group.size, trip, size, quick, slow, sustained))
    best, worst = min(links, key=_a_byte), max(links, key=_a_byte)
    if worst.quick_seconds > long and _a_byte(worst) > _UNEQUAL * _a_byte(best):
        return worst
    return worst._replace(quick_seconds=trip + worst.size * _a_byte(best))


def _a_byte(link: Link) -> float:
    return (link.quick_seconds - link.trip) / link.size


class _Ring:
    """Each host sends its size to the next. All its ranks share that, and so use all its cards."""

    def __init__(self, group: Group, kernels: Kernels, hosts: _Hosts, sizes: Sequence[int]) -> None:
        sends, receives = [0] * group.size, [0] * group.size
        for host, following, size in zip(hosts, [*hosts[1:], hosts[0]], sizes):
            share = max(size // len(host), 1)
            for place, sender in enumerate(host):
                receiver = following[place % len(following)]
                sends[receiver] += share * (sender == group.rank)
                receives[sender] += share * (receiver == group.rank)
        data, arrived = (kernels.zeros(sum(counts), "uint8") for counts in (sends, receives))
        self._group = group
        self._collective = Collective(group, "alltoall", _NAME, data, (sends, receives))
        # `run` ends with a copy from the device, which a step's payloads do not make.
        self._copy_seconds = min(_seconds(lambda: to_host(arrived)) for _ in range(2))

    def run(self) -> None:
        self._group.run(self._collective)

    def time(self, repeats: int) -> tuple[float, float]:
        """The seconds of the slowest rank's quickest transfer, and of the slowest of all."""
        group, times = self._group, [_seconds(self.run) for _ in range(repeats)]
        own = np.array([max(min(times) - self._copy_seconds, 0), max(times)]).view(np.uint8)
        everyones = group.run(Collective(group, "allgather", f"{_NAME}.seconds", own))
        quick, slow = everyones.view(float).reshape(-1, 2).max(0).tolist()
        return quick, slow


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started
