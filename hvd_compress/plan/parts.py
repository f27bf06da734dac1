"""The plan's second level: which rank of a host codes which part of each bucket."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..codecs import EXACT, BF16Codec, Codec, FP16Codec, PowerSGDCodec
from ..config.options import Options
from ..kernels import WIDTHS, make_pieces
from ..reducers import BucketPlan, TwoLevelPlan
from ..reducers.flat import last_payloads
from ..state import TensorSpec
from ..transport.topology import Topology
from .layout import Piece, deal

#: Lays pieces out for an exchange and a codec, as this rank of so many sends them.
LayOut = Callable[[str, Codec, list[Piece], int, int], BucketPlan]
# MPI counts a message's bytes in a C int, and a rank may get one bucket from each on its host.
_MOST_MESSAGE_BYTES = (1 << 31) - (1 << 24)
# How many times the gradients a rank may be sent inside its host, unless that is little anyway.
_MOST_COPIES, _HARMLESS_BYTES = 2, 1 << 28
# Each piece starts on a cache line.
_LINE_BYTES = 64
# A message's headers take about 700 bytes, so exact values are not cut into smaller ones than this.
_LEAST_MESSAGE_BYTES = 4096
_CASTS = {"float16": FP16Codec(), "bfloat16": BF16Codec()}


def obstacle(codec: Codec, coded: Sequence[TensorSpec], sizes: Sequence[int]) -> str:
    """Why these tensors cannot go through two levels on hosts of these sizes, if they cannot."""
    # A host's weight in the mean is applied before its values are coded.
    if min(sizes) < max(sizes) and (codec.traits.drops_scale or codec.wire_dtype == "float16"):
        return f"{codec!r} has a fixed range, so it cannot weigh hosts of unequal size"
    for spec in () if codec.splittable else coded:
        if 4 * spec.size * max(sizes) > _MOST_MESSAGE_BYTES:
            return (
                f"{codec.name} takes {spec.key!r} whole, and a host's copies of it exceed the "
                "2 GB of a message unless it is in `exclude`"
            )
    return ""


def drawback(
    codec: Codec, coded: Sequence[TensorSpec], sizes: Sequence[int], bucket_bytes: int
) -> str:
    """Why "auto" does better to stay flat, if it does."""
    if min(sizes) < max(sizes) and not codec.on_device:
        return (
            f"the hosts are of unequal size, and {codec.name} may have a fixed range. If its "
            "result scales with its input, set hierarchical=True"
        )
    total = 4 * sum(spec.size for spec in coded)
    whole = 0 if codec.splittable else max((4 * spec.size for spec in coded), default=0)
    if isinstance(codec, PowerSGDCodec) and codec.batched:
        whole = max(whole, min(total, bucket_bytes * min(sizes)))
    received = max(sizes) * max(total / min(sizes), whole)
    if received > max(_MOST_COPIES * total, _HARMLESS_BYTES):
        return (
            f"one rank would need room for {received / total:.1f} times the gradients. If it has "
            "that, set hierarchical=True"
        )
    return ""


def exact_columns(size: int, hosts: int, columns: int) -> int:
    """How many columns share `size` bytes of exact values. Each has a message for every host."""
    return max(1, min(size // (hosts * _LEAST_MESSAGE_BYTES), columns))


class Divider:
    """Divides buckets among a host's ranks. Every rank finds the same parts."""

    def __init__(
        self,
        topology: Topology,
        rank: int,
        lay_out: LayOut,
        specs: Sequence[TensorSpec],
        options: Options,
        summed: bool,
    ) -> None:
        self._topology, self._rank, self._lay_out = topology, rank, lay_out
        self._specs, self._momentum = specs, options.mu
        #: Whether a mean is only rounded to its gradient's dtype, once it has been shared.
        self._final = not (summed or options.weight_decay or len(set(map(len, topology.hosts))) > 1)
        #: The values that each column has been given whole.
        self._loads = [0] * len(topology.columns)
        #: The most values in a bucket, with room to spare for padding.
        self.capacity = _MOST_MESSAGE_BYTES // (8 * max(map(len, topology.hosts)))

    def bucket(self, exchange: str, codec: Codec, pieces: list[Piece]) -> TwoLevelPlan:
        topology, rank = self._topology, self._rank
        parts: list[BucketPlan | None] = []
        for own, column in zip(self._divide(codec, pieces), topology.columns):
            place = column.index(rank) if rank in column else 0
            parts.append(self._lay_out(exchange, codec, own, place, len(column)) if own else None)
        shared = 0
        if codec.on_device and exchange != "low rank":  # These decode without their part's state.
            hosts = len(topology.hosts)
            shared = sum(math.prod(last_payloads(part, hosts)) for part in parts if part)
            shared *= shared < 2 * sum(piece.size for piece in pieces)
        cast = self._cast(pieces) if shared or self._final else EXACT
        rooms, tables = [_LINE_BYTES] * len(topology.host_of(rank)), []
        for place, part in enumerate(parts):
            if part:
                floats = make_pieces(**{n: part.pieces[n] for n in ("tensor", "offset", "size")})
                floats["length"] = WIDTHS[cast.wire_dtype] * floats["size"]
                padded = -(-floats["length"] // _LINE_BYTES) * _LINE_BYTES
                floats["start"] = sum(rooms[:place]) + np.cumsum(padded) - padded
                rooms[place] = int(padded.sum())
                tables.append(floats)
        contexts = [ctx for part in parts if part for ctx in part.contexts]
        whole = np.concatenate(tables)
        return TwoLevelPlan(
            "two levels", cast, whole, contexts, sum(rooms), topology, parts, rooms, shared
        )

    def _cast(self, pieces: list[Piece]) -> Codec:
        """The narrowest that holds these gradients exactly, with their momentum.

        A shard's dtype is that of FSDP's own messages, and its gradient may be wider.
        """
        specs = [self._specs[piece.tensor] for piece in pieces]
        dtype, *others = {"float32" if spec.whole_size else spec.dtype for spec in specs}
        return EXACT if others or self._momentum else _CASTS.get(dtype, EXACT)

    def _divide(self, codec: Codec, pieces: list[Piece]) -> list[list[Piece]]:
        """Equal parts or, where the codec takes tensors whole, each to the least busy column."""
        loads = self._loads
        if codec.splittable:
            size, hosts = 4 * sum(piece.size for piece in pieces), len(self._topology.hosts)
            used = exact_columns(size, hosts, len(loads)) if codec is EXACT else len(loads)
            return deal(pieces, used) + [[] for _ in loads[used:]]
        batched = isinstance(codec, PowerSGDCodec) and codec.batched
        parts: list[list[Piece]] = [[] for _ in loads]
        for unit in [pieces] if batched else [[piece] for piece in pieces]:
            idlest = loads.index(min(loads))
            parts[idlest] += unit
            loads[idlest] += sum(piece.size for piece in unit)
        return parts
