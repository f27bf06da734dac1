"""The ranks of a 2-D mesh, and how all of them come to one verdict.

Each shard has an engine of its own, which knows only the ranks that hold that shard. What one
engine finds, the rest of the mesh must hear, or it would go on alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch.distributed as dist

from ..engine import handshake
from ..groups import Collective
from .process_group import connect

_NAME = "hvd_compress.mesh"


class Mesh:
    def __init__(
        self,
        ranks: Sequence[Sequence[int]],
        replicate_group: dist.ProcessGroup,
        shard_group: dist.ProcessGroup,
    ) -> None:
        self._members = sorted(rank for row in ranks for rank in row)
        whole = None
        if len(self._members) < dist.get_world_size():
            whole = dist.new_group(self._members, use_local_synchronization=True)
        #: The ranks that hold this shard, those of this replica, and all of the mesh.
        self.replicas, self.shards = connect(replicate_group), connect(shard_group)
        self.everyone = connect(whole)

    def places(self) -> list[tuple[int, int]]:
        """The replica and the shard of each rank."""
        own = self.replicas.rank, self.shards.rank
        return [(r, s) for r, s in self.everyone.gather_json(f"{_NAME}.places", own)]

    def any(self, flags: Sequence[bool], error: Exception | None) -> list[bool]:
        """Whether any rank has set each flag. If any has an error, all raise."""
        bits = np.packbits([error is not None, *flags])
        for group in (self.shards, self.replicas):
            if group.size > 1:
                rows = group.run(Collective(group, "allgather", _NAME, bits))
                bits = np.bitwise_or.reduce(rows.reshape(group.size, -1))
        failed, *found = np.unpackbits(bits, count=1 + len(flags)).astype(bool).tolist()
        if failed:
            own = error and [isinstance(error, ValueError), str(error) or repr(error)]
            errors = zip(self._members, self.everyone.gather_json(f"{_NAME}.error", own))
            rank, (is_refusal, text) = next(pair for pair in errors if pair[1])
            raise error or (ValueError if is_refusal else RuntimeError)(f"on rank {rank}: {text}")
        return found

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It must hold no collective."""
        error = None
        try:
            yield
        except Exception as failure:
            error = failure
        self.any([], error)

    def require_equal(self, facts: Mapping[str, object]) -> None:
        digests = self.everyone.gather_json(f"{_NAME}.digest", handshake.digest(facts))
        if len(set(digests)) > 1:
            handshake.require_equal(self.everyone.gather_json(f"{_NAME}.facts", facts))
