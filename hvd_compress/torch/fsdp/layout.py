"""Which ranks hold what of a sharded model: its replicas, its shards and tensor parallelism."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from ...policies.rules import UnservedError
from ...transport.torch_distributed import connect

_ONE_MESH = "Give every fully_shard the same mesh, beside at most one of tensor parallelism."
_MESH = 'mesh=init_device_mesh(device, ({}, {}), mesh_dim_names=("replicate", "shard"))'


class Layout:
    """`infos` are FSDP's own descriptions of its meshes. Making it on all ranks is collective."""

    def __init__(self, infos: Sequence[Any], parameters: Sequence[DTensor]) -> None:
        info = infos[0]
        #: Where FSDP runs its collectives, which is the current device of this kind.
        self.device = torch.device(info.mesh.device_type)
        #: The ranks of FSDP's mesh.
        self.ranks: list[int] = info.mesh.mesh.flatten().tolist()
        if any(other.mesh.mesh.tolist() != info.mesh.mesh.tolist() for other in infos):
            raise UnservedError(f"the model's weights are on several meshes. {_ONE_MESH}")
        #: The ranks among which FSDP cuts the weights, unless it only replicates them.
        self.shard_group: dist.ProcessGroup | None = getattr(info, "shard_process_group", None)
        if info.replicate_mesh_dim is None or info.mesh.size(info.replicate_mesh_dim) == 1:
            raise self._without_replicas(tuple(info.mesh.shape))
        #: The ranks that hold the same shards.
        self.replicate_group: dist.ProcessGroup = info.replicate_process_group
        meshes = {parameter.device_mesh for parameter in parameters}
        groups = [mesh.get_group(dim) for mesh in meshes for dim in self._other_dims(mesh)]
        if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
            raise UnservedError(f"the model's weights are split in several ways. {_ONE_MESH}")
        #: The ranks among which tensor parallelism splits the weights, if it does.
        self.tensor_group = groups[0] if groups else None

    def split_of(self, parameter: DTensor) -> int | None:
        """The dimension that tensor parallelism splits. Without one, its ranks hold copies."""
        for dim in self._other_dims(parameter.device_mesh) if self.tensor_group else ():
            if type(placement := parameter.placements[dim]) is Shard:
                return placement.dim
            if not placement.is_replicate():
                raise UnservedError(f"tensor parallelism has placed a weight as {placement!r}")
        return None

    def _other_dims(self, mesh: Any) -> list[int]:
        """Those that lead out of FSDP's mesh."""
        members = (dist.get_process_group_ranks(mesh.get_group(dim)) for dim in range(mesh.ndim))
        return [dim for dim, ranks in enumerate(members) if not set(ranks) <= set(self.ranks)]

    def _without_replicas(self, shape: tuple[int, ...]) -> UnservedError:
        hosts = collections.Counter([""])
        if self.shard_group is not None:
            group = connect(self.shard_group, self.device)
            hosts = collections.Counter(group.gather_json(__name__, group.host()))
        fault = f"the model's mesh of shape {shape} has no replicas"
        if len(hosts) == 1:
            return UnservedError(
                f"{fault} and lies within one host, so nothing crosses a link between hosts. On "
                f"several hosts, give fully_shard {_MESH.format('hosts', 'ranks_per_host')}."
            )
        sizes = set(hosts.values())
        mesh = _MESH.format(len(hosts), sizes.pop() if len(sizes) == 1 else "ranks_per_host")
        return UnservedError(
            f"{fault} and spans {len(hosts)} hosts. So in each step its weights cross the link "
            "between them as well as its gradients, and neither can be compressed. Shard within a "
            f"host and replicate across hosts: pass {mesh} to every fully_shard."
        )
