"""Which part of each weight the ranks of a sharded model hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

Shape = tuple[int, ...]
#: A part of a weight, as the range of its indices along each dimension.
Box = tuple[range, ...]


@dataclasses.dataclass
class Sharding:
    """Weights are cut as `torch.chunk` cuts them, so the last shards may be short or empty."""

    #: The replica and the shard of each rank.
    places: list[tuple[int, int]]
    #: The whole shape of each weight, and the dimension that is cut, by key.
    weights: dict[str, tuple[Shape, int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def whole(cls, ranks: int, shapes: Mapping[str, Shape]) -> Sharding:
        """A model that is not sharded, of which every rank is a replica."""
        return cls([(rank, 0) for rank in range(ranks)], {k: (s, 0) for k, s in shapes.items()})

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Sharding:
        weights = described["weights"].items()
        sharding = cls(
            [(int(replica), int(shard)) for replica, shard in described["places"]],
            {key: (tuple(map(int, w["shape"])), int(w["dim"])) for key, w in weights},
        )
        grid = [(r, s) for r in range(sharding.replicas) for s in range(sharding.shards)]
        if sorted(sharding.places) != grid:
            raise ValueError(f"its ranks' places {sharding.places} do not make a mesh")
        return sharding

    def describe(self) -> dict[str, Any]:
        """In JSON's types."""
        weights = {
            k: {"shape": list(shape), "dim": dim} for k, (shape, dim) in self.weights.items()
        }
        return {"places": list(map(list, self.places)), "weights": weights}

    @property
    def shards(self) -> int:
        return len({shard for _, shard in self.places})

    @property
    def replicas(self) -> int:
        return len(self.places) // self.shards

    def holders(self) -> list[list[int]]:
        """For each shard, the ranks that hold it, in the order of their replicas."""
        holders: list[list[int]] = [[] for _ in range(self.shards)]
        for rank in sorted(range(len(self.places)), key=self.places.__getitem__):
            holders[self.places[rank][1]].append(rank)
        return holders

    def boxes(self, key: str) -> list[Box]:
        """Each shard's part of this weight."""
        (shape, dim), shards = self.weights[key], self.shards

        def cut(length: int, shard: int) -> range:
            longest = -(-length // shards)
            return range(length)[shard * longest : (shard + 1) * longest]

        return [
            tuple(cut(n, shard) if axis == dim else range(n) for axis, n in enumerate(shape))
            for shard in range(shards)
        ]


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))
    return common if all(common) else None


def within(part: Box, box: Box) -> tuple[slice, ...]:
    """The index of `part` in an array that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box))
