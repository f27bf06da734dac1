"""Ballots under `torch.distributed`, whose collectives must all start in one order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from .ballots import Ballots, Count
from .torch_buffers import HOST

# This range of tags lies below those of `torch_peers`.
_TAGS = 2**27


def make_ballots(ranks: Sequence[int], token: int) -> Ballots:
    """`ranks` are the job's own numbers. All give the same `token`, which no other ballots have."""
    on_gloo = "cpu:gloo" in dist.get_backend_config()
    return (TaggedBallots if on_gloo else StoredBallots)(ranks, token)


class TaggedBallots(Ballots):
    """Messages from rank to rank, which fail at once if a rank has died."""

    def __init__(self, ranks: Sequence[int], token: int) -> None:
        self._ranks, self._tag = ranks, _TAGS + token % _TAGS

    def cast(self, values: np.ndarray) -> Count:
        rows = np.tile(values, (len(self._ranks), 1))
        own, me = torch.tensor(values, device=HOST), dist.get_rank()
        works: list[dist.Work | None] = []
        for row, rank in zip(torch.from_numpy(rows), self._ranks):
            if rank != me:
                works += dist.irecv(row, rank, tag=self._tag), dist.isend(own, rank, tag=self._tag)

        def count() -> np.ndarray:
            for work in filter(None, works):
                work.wait()
            return rows

        return count


class StoredBallots(Ballots):
    """NCCL has no tags, so these go through the job's key-value store."""

    def __init__(self, ranks: Sequence[int], token: int) -> None:
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"hvd_compress.ballots.{token}", store)
        self._ranks, self._me, self._number = ranks, dist.get_rank(), 0

    def cast(self, values: np.ndarray) -> Count:
        store, number = self._store, self._number
        self._number += 1
        store.set(f"{number}.{self._me}", values.tobytes().hex())

        def count() -> np.ndarray:
            store.delete_key(f"{number - 2}.{self._me}")  # All have cast again since they read it.
            rows = store.multi_get([f"{number}.{rank}" for rank in self._ranks])
            return np.stack([np.frombuffer(bytes.fromhex(row.decode()), np.int64) for row in rows])

        return count
