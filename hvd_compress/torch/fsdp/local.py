"""Local steps under FSDP2. A host is one replica, or several that average their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ...compressors import Compressor
from ...state import TensorSpec
from ..local.hosts import Hosts, distributed_hosts, own_host
from ..local.replica import Replica
from ..local.steps import LocalSteps
from .catalogue import Catalogue
from .seam import Shard


class LocalFsdp(Replica):
    def __init__(
        self, compression: Compressor, catalogue: Catalogue, optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self._runtime, self._catalogue = compression._runtime, catalogue
        self._model, self._mesh = catalogue.model, catalogue.mesh
        self.group, self.shard = self._mesh.replicas, self._mesh.shard[0]
        self.loop = LocalSteps(compression, self, optimizers, warn=dist.get_rank() == 0)

    def before_reduction(self, shards: list[Shard]) -> None:
        pass

    def after_reduction(self, shards: list[Shard]) -> None:
        pass

    @torch.no_grad()
    def after_backward(self, due: list[Shard]) -> None:
        if not due:
            return
        self._model.join_streams()
        inside = self.loop.shared.hosts.inside
        used = torch.tensor([float(shard.pending is not None) for shard in due], device="cpu")
        inside.add_up([used])  # A host's replicas may have used different weights.
        shards = list(itertools.compress(due, used.tolist()))
        for shard in shards:
            shard.narrow()
        inside.add_up([shard.offer(self.group.size) for shard in shards], 1 / inside.size)
        for shard in shards:
            shard.deliver()
            shard.pending = None
        if shards:  # `autograd.grad` leaves none.
            self._model.check_hooks()
            self.loop.after_backward()

    def weights(self) -> Sequence[torch.Tensor]:
        return [shard.parameter for shard in self._catalogue.shards]

    def describe(self, index: int) -> TensorSpec:
        return self._catalogue.describe(self._catalogue.shards[index])

    def find_hosts(self) -> Hosts:
        """The mesh has already applied `hierarchical`, if that is on."""
        layout = self._model.layout
        own = own_host(self.group, self._runtime.options.hierarchical and "auto")
        return distributed_hosts(layout.replicate_group, own, self._mesh.everyone, layout.device)[0]

    def after_connecting(self) -> None:
        self._mesh.note_layout(self._runtime.ledger)

    def after_meeting(self) -> None:
        self._model.reshard()
