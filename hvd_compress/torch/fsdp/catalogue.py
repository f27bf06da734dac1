"""The names and cuts of a sharded model's weights, as the compressor's state knows them."""

from __future__ import annotations

import dataclasses
import itertools

from ...exchange import Runtime
from ...state import Cut, Sharding, TensorSpec, check_dtype
from ..work import dtype_name
from .mesh import Mesh
from .seam import Shard, ShardedModel


class Catalogue:
    """`names` has each shard's own name, and the one that wrappers have made of it."""

    def __init__(
        self, runtime: Runtime, model: ShardedModel, mesh: Mesh, names: dict[Shard, tuple[str, str]]
    ) -> None:
        self._runtime, self.model, self.mesh, self._names = runtime, model, mesh, names
        self.shards = list(names)
        self._sharding = Sharding(mesh.places(), ways=mesh.ways)

    def declare(self) -> None:
        """Announce the weights, so that their state can be loaded before the first step."""
        runtime, store, mesh = self._runtime, self._runtime.store, self.mesh
        runtime.join(("fsdp", *self.model.layout.ranks), lambda: mesh.everyone)
        store.shard = mesh.shard
        store.sharding = self._sharding = store.sharding or self._sharding
        for shard, (name, _) in self._names.items():  # Frozen weights may have stored state too.
            self._sharding.weights.setdefault(name, self._cut_of(shard))
        runtime.note_names(itertools.chain(*self._names.values()))
        runtime.declare([self.describe(s) for s in self._names if s.parameter.requires_grad])

    def describe(self, shard: Shard) -> TensorSpec:
        (name, alias), names = self._names[shard], self._runtime.names
        dtype = check_dtype(name, dtype_name(shard.reduce_dtype))
        spec = names.find(shard) or names.add(shard, name, shard.shape, dtype, alias)
        cut = self._sharding.weights[spec.key] = self._cut_of(shard)
        copied, size = self.mesh.ways > 1 and cut.split is None, shard.parameter.numel()
        return dataclasses.replace(spec, dtype=dtype, whole_size=size, copied=copied, due=shard.due)

    def _cut_of(self, shard: Shard) -> Cut:
        return Cut(shard.whole_shape, shard.dim, self.model.layout.split_of(shard.parameter))
