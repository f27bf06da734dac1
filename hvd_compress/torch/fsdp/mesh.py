"""The ranks of a mesh, and how all of them come to one verdict.

Each shard has an exchange of its own, which knows only the ranks that hold that shard. What one
exchange finds, the rest of the mesh must hear, or it would go on alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch.distributed as dist

from ...stats import Ledger
from ...transport.agreement import raise_together
from ...transport.group import Collective, Group, Solo
from ...transport.topology import arrange
from ...transport.torch_distributed import connect
from ...transport.torch_mesh import MeshGroup
from .layout import Layout

_NAME = "hvd_compress.mesh"
_SPLIT_REPLICA = (
    "A replica spans hosts, so FSDP's own traffic crosses them too. It is not compressed or "
    "counted here. Use a mesh of shape (hosts, ranks_per_host)."
)


class Mesh:
    def __init__(self, layout: Layout) -> None:
        def among(group: dist.ProcessGroup | None) -> Group:
            return Solo() if group is None else connect(group, layout.device)

        #: The ranks that hold this shard.
        self.replicas = among(layout.replicate_group)
        #: Those among which FSDP and tensor parallelism divide this replica.
        self._cuts = cut, split = among(layout.shard_group), among(layout.tensor_group)
        #: This rank's shard, and of how many.
        self.shard = cut.rank * split.size + split.rank, cut.size * split.size
        #: Into how many parts tensor parallelism splits a weight.
        self.ways = split.size
        self._replica = MeshGroup(cut, split) if split.size > 1 else cut
        if len(layout.ranks) * split.size == dist.get_world_size():
            self.everyone = connect(None, layout.device)
        else:
            self.everyone = MeshGroup(self._replica, self.replicas)
        #: The ranks of this one's host, if each of several hosts is one replica.
        self._sharers = 0
        self._split = False

    def find_hosts(self, hierarchical: bool | int | str) -> None:
        """Meet the option on the whole mesh, since sharding inside a host is the first level."""
        names = self.everyone.gather_json(f"{_NAME}.hosts", self.everyone.host())
        topology, places = arrange(names, hierarchical, elastic=False), self.places()
        own = topology.host_of(self.everyone.rank)
        self.replicas.fast_group = topology.hosts.index(own)
        held = [{places[rank][0] for rank in host} for host in topology.hosts]
        self._split = sum(map(len, held)) > self.replicas.size
        if not self._split and len(held) == self.replicas.size:
            self._sharers = len(own)

    def note_layout(self, ledger: Ledger) -> None:
        """Say what an exchange cannot know, since it sees only the ranks that hold one shard."""
        if self._split:
            ledger.notes["mesh"] = _SPLIT_REPLICA
        elif self._sharers:
            note = f"Each of the {self.replicas.size} hosts is one replica of the sharded model."
            ledger.note_layout(note, self._sharers, rings=self._sharers)

    def places(self) -> list[tuple[int, int]]:
        """The replica and the shard of each rank."""
        own = self.replicas.rank, self.shard[0]
        return [(r, s) for r, s in self.everyone.gather_json(f"{_NAME}.places", own)]

    def any(
        self, flags: Sequence[bool], error: Exception | None, across: bool = True
    ) -> list[bool]:
        """Whether any rank has set each flag. If any has an error, all raise.

        Unless `across`, only the ranks of this replica take part.
        """
        bits = np.packbits([error is not None, *flags])
        for group in (*self._cuts, self.replicas) if across else self._cuts:
            if group.size > 1:
                rows = group.run(Collective(group, "allgather", _NAME, bits))
                bits = np.bitwise_or.reduce(rows.reshape(group.size, -1))
        failed, *found = np.unpackbits(bits, count=1 + len(flags)).astype(bool).tolist()
        if failed:
            raise_together(self.everyone if across else self._replica, error, self.everyone.rank)
        return found

    def norm(self, own: float) -> float:
        """That of a whole replica, from each shard's."""
        norms = np.array([own]).view(np.uint8)
        for group in self._cuts:
            if group.size > 1:
                norms = group.run(Collective(group, "allgather", _NAME, norms))
        return math.hypot(*norms.view(float))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """As `agreement.together`, but with two small messages, since it runs in every step."""
        error = None
        try:
            yield
        except Exception as failure:
            error = failure
        self.any([], error)
