"""The plan: which tensors are sent exactly, the buckets of all, and their exchanges.

It is plain data, made by a pure function that needs neither ranks nor kernels.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..codecs import EXACT, Codec, Context, PowerSGDCodec, table_pieces
from ..config.options import Options, exchanges_of
from ..kernels import SparseFormat, marks_size, scaled_sides
from ..reducers import BucketPlan
from ..state import TensorSpec
from ..transport.topology import Topology
from .layout import Piece, deal, fill
from .parts import Divider

_MOST_RANKS_TO_GATHER = 4
# Horovod counts an allgather's bytes in a C int. A payload is at most twice its dense bytes.
_MOST_GATHERED_BYTES = 1 << 29
# A device codes a bucket of the host's size in less time than Python takes to launch it.
_MOST_DEVICE_BUCKETS = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    codec: Codec
    exchange: str
    #: In the order that their gradients are expected.
    buckets: Sequence[BucketPlan]
    #: For each tensor, why it is sent exactly, or None if it is coded.
    reasons: Sequence[str | None]
    topology: Topology

    @property
    def rotated(self) -> list[int]:
        """The tensors whose noise is spread over their blocks."""
        rotates = self.codec.traits.format.rotate
        return [index for index, reason in enumerate(self.reasons) if rotates and not reason]


def choose_exchange(codec: Codec, wanted: str, ranks: int, coders: int) -> str:
    """`coders` of the ranks send each value. Between two, a gather sends no more than shards do."""
    allowed = exchanges_of(codec)
    if wanted in allowed:
        return wanted
    few = coders <= 2 or (wanted != "fewest_bytes" and ranks <= _MOST_RANKS_TO_GATHER)
    order = "allreduce", *(("gather", "sharded") if few else ("sharded", "gather"))
    return next(name for name in order if name in allowed)


def make_plan(
    specs: Sequence[TensorSpec],
    order: Sequence[int],
    options: Options,
    codec: Codec,
    rank: int,
    ranks: int,
    reasons: Sequence[str | None],
    topology: Topology | None = None,
    on_device: bool = False,
    summed: bool = False,
) -> Plan:
    """`order` lists the tensors' indices in the order that their gradients are expected.

    `reasons` says why each tensor is sent exactly, if it is. All ranks get the same plan, but for
    the seeds of codecs that draw for each rank. Without a `topology` they share one host.
    """
    topology = topology or Topology((tuple(range(ranks)),))
    coders = len(topology.hosts) if topology.two_levels else ranks
    exchange = choose_exchange(codec, options.exchange, ranks, coders)
    gathering = coders if exchange == "gather" else 2
    most = _MOST_GATHERED_BYTES // gathering // 4
    capacity = min(options.bucket_bytes // 4, most)

    def tensors(exact: bool) -> list[Piece]:
        return [Piece(i, 0, specs[i].size) for i in order if bool(reasons[i]) == exact]

    def flat(kind: str, codec: Codec, group: list[Piece], rank: int, ranks: int) -> BucketPlan:
        shards = deal(group, ranks) if kind == "sharded" else [group]
        return _lay_out(kind, codec, shards, specs, rank)

    divider = Divider(topology, rank, flat, specs, options, summed) if topology.two_levels else None
    if divider:  # Each part is as large as a flat bucket, since every round costs all ranks a hop.
        capacity, most = (
            min(n * len(topology.columns), divider.capacity) for n in (capacity, most)
        )

    def grouped(codec: Codec, pieces: list[Piece]) -> list[list[Piece]]:
        groups = fill(pieces, capacity, codec.splittable)
        # Choosing values takes several times a bucket's memory.
        fused = codec.splittable and not isinstance(codec.traits.format, SparseFormat)
        joins = on_device and options.joins_buckets and fused
        return _joined(groups, most // capacity) if joins else groups

    def bucket(kind: str, codec: Codec, group: list[Piece]) -> BucketPlan:
        if divider:
            return divider.bucket(kind, codec, group)
        return flat(kind, codec, group, rank, ranks)

    if isinstance(codec, PowerSGDCodec):
        groups = list(_factored(codec, tensors(exact=False), specs, capacity))
        factored = {piece.tensor for group in groups for piece in group}
        reasons = [
            r or (None if i in factored else "not worth factoring") for i, r in enumerate(reasons)
        ]
        buckets = [bucket("low rank", codec, group) for group in groups]
    else:
        groups = grouped(codec, tensors(exact=False))
        buckets = [bucket(exchange, codec, group) for group in groups]
    buckets += [bucket("allreduce", EXACT, g) for g in grouped(EXACT, tensors(exact=True))]
    place = {index: place for place, index in enumerate(order)}

    def due(bucket: BucketPlan) -> tuple[int, int]:
        indices = bucket.pieces["tensor"].tolist()
        return max(specs[index].due for index in indices), place[indices[-1]]

    buckets.sort(key=due)
    return Plan(codec, exchange, buckets, reasons, topology)


def _joined(groups: list[list[Piece]], longest: int) -> list[list[Piece]]:
    """Runs of up to `longest` groups as one each. The pieces stay those of the host."""
    run = max(1, min(-(-len(groups) // _MOST_DEVICE_BUCKETS), longest))
    return [list(itertools.chain(*groups[at : at + run])) for at in range(0, len(groups), run)]


def _factored(
    codec: PowerSGDCodec, tensors: list[Piece], specs: Sequence[TensorSpec], capacity: int
) -> Iterator[list[Piece]]:
    """The groups of tensors that are worth factoring."""
    if not codec.batched:
        tensors = [piece for piece in tensors if codec.sides(piece.size, specs[piece.tensor].shape)]
    for group in fill(tensors, capacity, split=False):
        if not codec.batched or codec.sides(sum(piece.size for piece in group), None):
            yield group


def _lay_out(
    exchange: str, codec: Codec, shards: list[list[Piece]], specs: Sequence[TensorSpec], rank: int
) -> BucketPlan:
    """Shards take equal room, and in each the pieces follow one another on multiples of 4 bytes."""
    owners = np.array([owner for owner, shard in enumerate(shards) for _ in shard])
    tensors, offsets, sizes = zip(*(piece for shard in shards for piece in shard))
    contexts = [
        Context(specs[tensor].key, offset, specs[tensor].shape, rank=owner)
        for tensor, offset, owner in zip(tensors, offsets, owners.tolist())
    ]
    own = [dataclasses.replace(ctx, rank=rank) for ctx in contexts]
    pieces = table_pieces(codec, sizes, own)
    pieces["tensor"], pieces["offset"] = tensors, offsets
    if codec.traits.format.rotate:
        widths, heights = zip(*(scaled_sides(specs[tensor].shape) for tensor in tensors))
        pieces["width"], pieces["height"], pieces["origin"] = widths, heights, offsets
        pieces["length"] += list(map(marks_size, sizes, widths))
    if isinstance(codec, PowerSGDCodec) and codec.batched:  # Each counts for its share of bytes.
        pieces["length"] = [codec.payload_size(sum(sizes)) * size // sum(sizes) for size in sizes]
    room = 4 * -(-pieces["length"] // 4)
    before = np.cumsum(room) - room
    starts = before - before[np.searchsorted(owners, owners)]
    shard_bytes = int((starts + room).max())
    pieces["start"] = starts + owners * shard_bytes
    return BucketPlan(exchange, codec, pieces, contexts, shard_bytes * len(shards))
