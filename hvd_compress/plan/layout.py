"""Which values travel together. The layout depends only on the tensors' order and sizes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..kernels import BLOCK


class Piece(NamedTuple):
    tensor: int
    offset: int
    size: int


def fill(pieces: Iterable[Piece], capacity: int, split: bool) -> list[list[Piece]]:
    """Pack pieces, in order, into groups of about `capacity` values.

    Only a piece larger than a group is cut, and only on a block boundary of its tensor.
    """
    capacity = max(BLOCK, capacity // BLOCK * BLOCK)
    groups: list[list[Piece]] = []
    room = 0
    for tensor, offset, size in pieces:
        for at in range(0, size, capacity if split else max(size, 1)):
            length = min(capacity, size - at) if split else size
            if length > room:
                groups.append([])
                room = capacity
            groups[-1].append(Piece(tensor, offset + at, length))
            room -= length
    return groups


def deal(pieces: list[Piece], count: int) -> list[list[Piece]]:
    """Cut pieces into `count` shards whose numbers of blocks differ by at most one."""
    blocks = sum(-(-piece.size // BLOCK) for piece in pieces)
    shards: list[list[Piece]] = [[] for _ in range(count)]
    dealt = shard = 0
    for tensor, offset, size in pieces:
        while size:
            while (room := blocks * (shard + 1) // count - dealt) == 0:
                shard += 1
            length = min(size, room * BLOCK)
            shards[shard].append(Piece(tensor, offset, length))
            offset, size, dealt = offset + length, size - length, dealt + -(-length // BLOCK)
    return shards
