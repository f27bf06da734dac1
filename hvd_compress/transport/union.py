"""The union of all ranks' bits, in few bytes where few are set, and mostly in one trip."""

from __future__ import annotations

import zlib

import numpy as np

from .group import Collective, Group

# A message starts with its length, or with this if the bits are too many to list.
_HEAD, _TOO_LONG = np.dtype("<i8"), 1 << 62
_LEAST_ROOM = 56


class Union:
    """All ranks must make the same calls. Each starts with about the room that the last needed."""

    def __init__(self, name: str) -> None:
        self._name, self._room = name, _LEAST_ROOM

    def of(self, group: Group, own: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """The bitwise or of these bytes, and how many bytes this rank has sent in each message."""
        sent: list[float] = []

        def run(kind: str, label: str, data: np.ndarray) -> np.ndarray:
            collective = Collective(group, kind, f"{self._name}.{label}", data)
            sent.append(collective.bytes_sent)
            return group.run(collective).reshape(group.size, -1)

        # Beyond this length, gathering the lists would send more than reducing all the bytes.
        most = max(2 * len(own) // group.size, _LEAST_ROOM)
        listed = _pack(own) if np.count_nonzero(own) <= max(most // 4, 4096) else None
        head = np.array([_TOO_LONG if listed is None else len(listed)], _HEAD).tobytes()
        rows = run("allgather", "first", _padded(head + (listed or b""), len(head) + self._room))
        longest = int(rows[:, : len(head)].copy().view(_HEAD).max())
        lists, fitted = rows[:, len(head) :], longest <= self._room
        self._room = _LEAST_ROOM + (longest + longest // 4) * (longest <= most // 8)
        if not fitted and longest > most:
            shards = run("alltoall", "shard", np.pad(own, (0, -len(own) % group.size)))
            return run("allgather", "all", np.bitwise_or.reduce(shards)).ravel()[: len(own)], sent
        if not fitted:
            lists = run("allgather", "lists", _padded(listed or b"", longest))
        union = np.zeros_like(own)
        for packed in {row.tobytes() for row in lists}:
            places, values = _unpack(packed)
            union[places] |= values
        return union, sent


def _padded(message: bytes, length: int) -> np.ndarray:
    return np.frombuffer(bytearray(message[:length].ljust(length, b"\0")), np.uint8)


def _pack(own: np.ndarray) -> bytes:
    """Eight planes for the gaps between the bytes that are set, and one for those bytes."""
    places = np.flatnonzero(own)
    gaps = np.diff(places, prepend=0).astype("<i8").view(np.uint8).reshape(-1, 8)
    return zlib.compress(gaps.T.tobytes() + own[places].tobytes(), 1)


def _unpack(packed: bytes) -> tuple[np.ndarray, np.ndarray]:
    planes = np.frombuffer(zlib.decompressobj().decompress(packed), np.uint8).reshape(9, -1)
    return planes[:8].T.copy().view("<i8").ravel().cumsum(), planes[8]
