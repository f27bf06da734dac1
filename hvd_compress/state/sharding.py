"""Which part of each weight the ranks of a sharded model hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

Shape = tuple[int, ...]
#: A part of a weight, as the range of its indices along each dimension.
Box = tuple[range, ...]


class Cut(NamedTuple):
    """A weight's whole shape, and the dimensions that FSDP cuts and tensor parallelism splits."""

    shape: Shape
    dim: int = 0
    split: int | None = None


@dataclasses.dataclass
class Sharding:
    """Weights are cut as `torch.chunk` cuts them, so the last shards may be short or empty."""

    #: The replica and the shard of each rank.
    places: list[tuple[int, int]]
    weights: dict[str, Cut] = dataclasses.field(default_factory=dict)
    #: Tensor parallelism splits a weight first. Shard s is FSDP's s // ways of its part s % ways.
    ways: int = 1

    @classmethod
    def whole(cls, ranks: int, shapes: Mapping[str, Shape]) -> Sharding:
        """A model that is not sharded, of which every rank is a replica."""
        return cls([(rank, 0) for rank in range(ranks)], {k: Cut(s) for k, s in shapes.items()})

    @classmethod
    def restore(cls, described: Mapping[str, Any]) -> Sharding:
        weights = described["weights"].items()
        sharding = cls(
            [(int(replica), int(shard)) for replica, shard in described["places"]],
            {
                key: Cut(tuple(map(int, w["shape"])), int(w["dim"]), w.get("split"))
                for key, w in weights
            },
            int(described.get("ways", 1)),
        )
        grid = [(r, s) for r in range(sharding.replicas) for s in range(sharding.shards)]
        if sorted(sharding.places) != grid or sharding.shards % sharding.ways:
            raise ValueError(f"its ranks' places {sharding.places} do not make a mesh")
        return sharding

    def describe(self) -> dict[str, Any]:
        """In JSON's types."""
        weights = {
            k: {**cut._asdict(), "shape": list(cut.shape)} for k, cut in self.weights.items()
        }
        return {"places": list(map(list, self.places)), "weights": weights, "ways": self.ways}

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
        (shape, dim, split), ways, boxes = self.weights[key], self.ways, []
        for shard in range(self.shards):
            box = _chunk(tuple(map(range, shape)), split, shard % ways, ways)
            boxes.append(_chunk(box, dim, shard // ways, self.shards // ways))
        return boxes


def _chunk(box: Box, dim: int | None, number: int, count: int) -> Box:
    def cut(whole: range) -> range:
        longest = -(-len(whole) // count)
        return whole[number * longest : (number + 1) * longest]

    return tuple(cut(whole) if axis == dim else whole for axis, whole in enumerate(box))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))
    return common if all(common) else None


def within(part: Box, box: Box) -> tuple[slice, ...]:
    """The index of `part` in an array that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box))
