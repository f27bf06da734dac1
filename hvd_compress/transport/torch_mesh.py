"""All ranks of a 2-D mesh as one group, made of the mesh's own two.

A mesh may hold only some of the job's ranks, and a new process group would need the others too.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch.distributed as dist

from .group import Collective, Group

_NAME = "hvd_compress.mesh"


class MeshGroup(Group):
    """It carries host data only, and each collective has ended when `start` returns.

    A message goes along its sender's replica to the receiver's shard, and from there across.
    """

    ordered = True

    def __init__(self, shards: Group, replicas: Group) -> None:
        self._shards, self._replicas = shards, replicas
        grid = replicas.gather_json(_NAME, shards.gather_json(_NAME, dist.get_rank()))
        #: For each replica and shard, the rank here. Ranks keep their order in the job.
        self._grid = np.searchsorted(np.sort(grid, axis=None), grid)
        self.rank, self.size = int(self._grid[replicas.rank, shards.rank]), self._grid.size

    def start(self, collective: Collective) -> np.ndarray:
        data, grid = collective.data, self._grid
        if collective.kind == "allgather":
            messages = [data] * self.size
        else:
            even = [len(data) // self.size] * self.size
            messages = _cut(data, collective.splits[0] if collective.splits else even)
        by_sender = _hop(self._shards, [[messages[rank] for rank in column] for column in grid.T])
        arrived = _hop(self._replicas, list(zip(*by_sender)))
        in_grid_order = list(itertools.chain(*arrived))
        return np.concatenate([in_grid_order[place] for place in np.argsort(grid, axis=None)])

    def result(self, handle: np.ndarray) -> np.ndarray:
        return handle


def _hop(group: Group, outgoing: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
    """Give each rank its messages, of which all have as many, and take those from each."""
    sent = np.array([list(map(len, messages)) for messages in outgoing], np.int64)
    sizes = Collective(group, "alltoall", _NAME, sent.view(np.uint8).ravel())
    got = group.run(sizes).view(np.int64).reshape(sent.shape)
    data = np.concatenate(list(itertools.chain(*outgoing)))
    splits = sent.sum(1).tolist(), got.sum(1).tolist()
    received = group.run(Collective(group, "alltoall", _NAME, data, splits))
    return [_cut(part, lengths) for part, lengths in zip(_cut(received, splits[1]), got)]


def _cut(data: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    return np.split(data, np.cumsum(lengths)[:-1])
