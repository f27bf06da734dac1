"""Allgathers that are joined into fewer calls, on ranks that are threads."""

import threading
from concurrent import futures

import numpy as np
import pytest

from hvd_compress.transport import batches
from hvd_compress.transport.group import Collective

SIZES = [5, 0, 40, 13, 1, 64, 8]


def gather_all(paces):
    """Each rank's results and count of calls. It starts as many as its pace before each call."""
    ranks = len(paces)
    barrier, slots = threading.Barrier(ranks, timeout=20), [None] * ranks

    def rank(me):
        calls = []

        def allgather(data):
            slots[me] = data
            barrier.wait()
            calls.append(np.concatenate(slots))
            barrier.wait()
            return calls[-1]

        joined, results = batches.Batches(ranks, allgather), []
        own = [Collective(None, "allgather", "", payload(me, size)) for size in SIZES]
        while len(results) < len(own):
            results += joined.advance(own[len(results) : len(results) + paces[me]])
        return results, len(calls)

    with futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(rank, range(ranks)))


def payload(rank, size):
    return np.random.default_rng([rank, size]).integers(256, size=size, dtype=np.uint8)


@pytest.mark.parametrize(
    ("paces", "room", "calls"),
    [((7, 7), 1000, 1), ((7, 7), 64, 3), ((7, 1), 1000, 7), ((2, 7, 3), 1000, 4)],
)
def test_ranks_get_every_gather_however_they_cut_their_streams(paces, room, calls, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_BYTES", room * len(paces))
    wanted = [b"".join(payload(r, size).tobytes() for r in range(len(paces))) for size in SIZES]
    for results, count in gather_all(paces):
        assert ([result.tobytes() for result in results], count) == (wanted, calls)


@pytest.mark.parametrize(
    "other",
    [
        Collective(None, "alltoall", "", payload(0, 8)),
        Collective(None, "allgather", "", payload(0, 8), roll_call=True),
        Collective(None, "allgather", "", np.zeros(2**23 + 1, np.uint8)),
    ],
)
def test_a_batch_ends_at_what_must_go_alone(other):
    joined, small = batches.Batches(1, np.copy), Collective(None, "allgather", "", payload(0, 4))
    assert not joined.joins(other) and len(joined.advance([small, small, other, small])) == 2
