"""The ranks that train as one between meetings, and the exact sums among them."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...transport.ballots import Ballots
from ...transport.group import Group
from ...transport.topology import arrange
from ...transport.torch_ballots import make_ballots
from ...transport.torch_distributed import lend

_NAME = "hvd_compress.hosts"
_BUCKET_VALUES = 1 << 23
#: For each job, this rank's process group in each division of ranks that has been made.
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, Any]]
_groups = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Summer:
    """Some ranks, with their framework's allreduce of a tensor on `device`."""

    rank: int
    size: int
    device: torch.device
    all_reduce: Callable[[torch.Tensor], object]

    @torch.no_grad()
    def add_up(self, tensors: Sequence[torch.Tensor], factor: float = 1.0) -> None:
        """Replace each with the sum of `factor` times each rank's, in float32 or wider."""
        if self.size == 1 and factor == 1:
            return
        for bucket in _buckets(tensors):
            dtype = functools.reduce(torch.promote_types, {t.dtype for t in bucket}, torch.float32)
            flat = torch.cat([t.reshape(-1).to(self.device, dtype) for t in bucket])
            if not factor:  # What counts for nothing may be NaN.
                flat.zero_()
            elif factor != 1:
                flat.mul_(factor)
            for piece in flat.split(_BUCKET_VALUES) if self.size > 1 else ():
                self.all_reduce(piece)
            for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket])):
                tensor.copy_(total.view(tensor.shape))


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, values = [], 0
    for tensor in filter(torch.Tensor.numel, tensors):
        bucket.append(tensor)
        if (values := values + tensor.numel()) >= _BUCKET_VALUES:
            yield bucket
            bucket, values = [], 0
    if bucket:
        yield bucket


@dataclasses.dataclass(frozen=True)
class Hosts:
    #: The ranks that hold this rank's weights: on its host, and on all hosts.
    inside: Summer
    across: Summer
    #: Among all of the model's ranks, whichever shard they hold.
    ballots: Ballots


def own_host(group: Group, hierarchical: bool | int | str) -> tuple[int, ...]:
    """It is the first level of the exchange. Where there is none, each rank is on its own."""
    topology = arrange(group.gather_json(_NAME, group.host()), hierarchical, elastic=False)
    return topology.host_of(group.rank) if topology.two_levels else (group.rank,)


def new_token(group: Group) -> int:
    """A number that is the same on all ranks, and that a restarted job does not repeat."""
    token: int = group.gather_json(f"{_NAME}.token", secrets.randbits(62))[0]
    return token


def distributed_hosts(
    replicas: dist.ProcessGroup, host: Sequence[int], everyone: Group, device: torch.device
) -> tuple[Hosts, dist.ProcessGroup]:
    """On all of the model's ranks. `host` has numbers among the `replicas`, and gets a group."""
    own = sorted(dist.get_global_rank(replicas, rank) for rank in host)
    division = sorted(set(map(tuple, everyone.gather_json(f"{_NAME}.ranks", own))))
    ranks = sorted(rank for each in division for rank in each)
    inside = _divide(division, replicas, is_whole_job=len(ranks) == dist.get_world_size())

    def among(group: dist.ProcessGroup) -> Summer:
        def all_reduce(tensor: torch.Tensor) -> None:
            dist.all_reduce(lend(tensor), group=group)

        return Summer(group.rank(), group.size(), device, all_reduce)

    return Hosts(among(inside), among(replicas), make_ballots(ranks, new_token(everyone))), inside


def _divide(division: list[tuple[int, ...]], like: dist.ProcessGroup, is_whole_job: bool) -> Any:
    """All ranks of the job must make every group, unless some of them have other work."""
    world: Any = dist.group.WORLD
    made = _groups.setdefault(world, {})
    backend = None if like is world else dist.get_backend(like)
    if (key := (backend, *division)) not in made:
        store: Any = dist.distributed_c10d._get_default_store()  # It has the job's time-out.
        for ranks in division:
            if (mine := dist.get_rank() in ranks) or is_whole_job:
                how: dict[str, Any] = {"use_local_synchronization": not is_whole_job}
                group = dist.new_group(list(ranks), store.timeout, backend, **how)
                made.update({key: group} if mine else {})
    return made[key]
