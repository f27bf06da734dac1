"""Fits a checkpoint to the job that loads it. A model that is not sharded is one shard."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from ..kernels.arrays import beside
from ..state.merge import Merge, in_place
from ..state.names import name_in
from ..state.sharding import Box, Sharding, overlap, shape_of, within
from ..state.store import Description, TensorState
from .archive import ArrayStream, Index, Reader


class _Stored(NamedTuple):
    """What the replicas held of one shard of one weight."""

    box: Box
    merge: Merge


class Resharder:
    """Gives each rank a stream of its own.

    On a mesh of the same shape that is the stored state. On any other it is the merged state of
    the values that the rank now holds, which is put together for one shard at a time.
    """

    def __init__(self, reader: Reader, sharding: Sharding | None) -> None:
        self.manifest, self._reader = reader.manifest, reader
        self._stored: list[Index] = reader.manifest["ranks"]
        shapes = {key: tuple(state["shape"]) for key, state in self._stored[0].items()}
        self._old = Sharding.whole(len(self._stored), shapes)
        if "sharding" in self.manifest:
            self._old = Sharding.restore(self.manifest["sharding"])
        self._wanted, self._new = sharding, Sharding([])
        #: For each rank, the stored rank whose state it takes. It is empty if states are merged.
        self._sources: list[int] = []
        self._parts: dict[str, list[_Stored]] = {}
        self._boxes: dict[str, list[Box]] = {}
        self._indices: list[Index] = []
        self._merged: dict[int, Mapping[str, TensorState]] = {}

    def indices(self, ranks: int) -> Sequence[Index]:
        """Check the whole file, and say what each of this many ranks gets."""
        self._reader.check()
        old, stored, holders = self._old, self._stored, self._old.holders()
        shapes = {k: w.shape for k, w in old.weights.items() if all(k in index for index in stored)}
        new = self._new = self._wanted or Sharding.whole(ranks, shapes)
        same = (old.replicas, old.shards) == (new.replicas, new.shards)
        for key, shape in shapes.items():
            parts = self._parts[key] = []
            for box, those in zip(old.boxes(key), holders):
                states = [stored[rank][key] for rank in those]
                if any(tuple(state["shape"]) != shape_of(box) for state in states):
                    raise ValueError(f"its ranks disagree on the shape of {key!r}")
                same = same and in_place(states, new.replicas)
                parts.append(_Stored(box, Merge(states)))
            ours = key if key in new.weights else name_in(key)
            if ours in new.weights:
                if new.weights[ours].shape != shape:
                    raise ValueError(
                        f"the compressor state is of another model: {key!r} has shape "
                        f"{new.weights[ours].shape} in this model but {shape} in the state."
                    )
                self._boxes[key] = new.boxes(ours)
                same = same and self._boxes[key] == [part.box for part in parts]
        if same:
            self._sources = [holders[shard][replica] for replica, shard in new.places]
            return [stored[source] for source in self._sources]
        self._indices = [{key: self._describe(key, *at) for key in shapes} for at in new.places]
        return self._indices

    def decisions(self, rank: int) -> Mapping[str, Any]:
        """`Auto` decides for each shard, and decides again on another mesh."""
        if not self._sources:
            return {}
        if "sharding" not in self.manifest:
            return self.manifest["decisions"]
        return self.manifest["sharding"]["decisions"][self._sources[rank]]

    def open(self, rank: int, own: Mapping[str, TensorState]) -> IO[bytes] | ArrayStream:
        """Open the ranks of one shard one after another, so that it is merged only once.

        `own` are the new states of rank 0, whose shard is merged in their arrays.
        """
        if self._sources:
            return self._reader.open(self._sources[rank])
        index, shard = self._indices[rank], self._new.places[rank][1]
        if shard not in self._merged:
            self._merged.clear()
            self._merged[shard] = own if shard == self._new.places[0][1] else _blank(index)
            self._merge(self._merged[shard], shard)
        return ArrayStream(self._merged[shard].values(), index)

    def _overlapping(self, key: str, shard: int) -> list[_Stored]:
        """A weight that this model lacks overlaps nothing. Of equal copies, one counts."""
        boxes, distinct = self._boxes.get(key), {part.box: part for part in self._parts[key]}
        return [p for p in distinct.values() if boxes and overlap(p.box, boxes[shard]) is not None]

    def _describe(self, key: str, replica: int, shard: int) -> Description:
        parts = self._overlapping(key, shard)
        first = (parts or self._parts[key])[0]
        box = self._boxes[key][shard] if key in self._boxes else first.box
        size = math.prod(shape_of(box))
        lengths = {name: size for part in parts for name in part.merge.lengths if name != "factor"}
        described = first.merge.result(replica, self._new.replicas)
        if parts and first.box == box:
            return described
        # A warm start and a mark fit only the matrix that they were made for.
        return {**described, "shape": list(shape_of(box)), "lengths": lengths, "mark": ""}

    def _merge(self, states: Mapping[str, TensorState], shard: int) -> None:
        for array in (array for state in states.values() for array in state.arrays.values()):
            array[:] = 0
        for theirs, those in enumerate(self._old.holders()):
            parts = {key: self._parts[key][theirs] for key in states}
            parts = {key: p for key, p in parts.items() if p in self._overlapping(key, shard)}
            for replica, rank in enumerate(those if parts else ()):
                for key, stored in self._reader.states(rank):
                    if key in parts:
                        _add(states[key], self._boxes[key][shard], parts[key], replica, stored)


def _blank(index: Index) -> dict[str, TensorState]:
    return {
        key: TensorState.restore(state, {n: np.empty(k, "f4") for n, k in state["lengths"].items()})
        for key, state in index.items()
    }


def _add(total: TensorState, box: Box, part: _Stored, replica: int, stored: TensorState) -> None:
    """Add one replica's share of the values that both boxes hold, in the units of `total`."""
    common, theirs = overlap(box, part.box), part.merge.result(0, 1)
    assert common is not None
    unit, scale = theirs["unit"] / total.residual_unit, total.scale / theirs["scale"]
    for name in total.arrays.keys() & part.merge.lengths.keys():
        gain = {"residual": unit, "momentum": scale}.get(name, 1)
        share = beside(total.arrays[name], part.merge.share(replica, stored, name) * gain)
        if part.box == box:
            total.arrays[name] += share
        else:
            values = share.reshape(stored.shape)[within(common, part.box)]
            total.arrays[name].reshape(total.shape)[within(common, box)] += values
