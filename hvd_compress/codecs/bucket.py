"""A bucket as a codec sees it: pieces of tensors, each with its place in one payload."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ..kernels import FLOATS, Array, Finite, Kernels, Table


@dataclasses.dataclass
class Context:
    """Which values are being coded. Seeded codecs draw from it, so decode with an equal one."""

    key: str = ""  # the tensor's name
    offset: int = 0  # of this piece in the flattened tensor
    shape: tuple[int, ...] | None = None  # of the whole tensor
    step: int = 0
    rank: int = 0  # that encodes
    stage: int = 0  # 1 when a shard's mean is encoded again

    def __post_init__(self) -> None:
        """NumPy's integers would overflow in the arithmetic on seeds and sizes."""
        numbers = self.offset, self.step, self.rank, self.stage
        self.offset, self.step, self.rank, self.stage = map(int, numbers)
        self.shape = None if self.shape is None else tuple(map(int, self.shape))


class Bucket:
    """Iterating gives the pieces. Built-in codecs hand the whole `table` to a kernel instead."""

    def __init__(self, kernels: Kernels, table: Table, contexts: Sequence[Context]) -> None:
        self.kernels, self.table, self.contexts = kernels, table, contexts
        #: Whether all means that were written since this was last set are finite.
        self.finite: Finite = True

    def __iter__(self) -> Iterator[Piece]:
        return (Piece(self, row, alone) for row, alone in enumerate(self._rows))

    def with_table(self, table: Table) -> Bucket:
        """The same pieces in other arrays."""
        return Bucket(self.kernels, table, self.contexts)

    @functools.cached_property
    def _rows(self) -> list[Table]:
        """Each piece alone, with its float32 values for a payload."""
        pieces = self.table.pieces.copy()
        pieces["start"], pieces["length"] = 0, 4 * pieces["size"]
        return [Table(self.table.tensors, piece[None]) for piece in pieces]


class Piece:
    """`size` values of one tensor, whose bytes are `payload[span]`."""

    def __init__(self, bucket: Bucket, row: int, alone: Table) -> None:
        table = bucket.table
        _, _, self.size, start, length, *_ = table.pieces[row].item()
        self.span = slice(start, start + length)
        step, stage = table.tensors.step, table.stage
        self.ctx = dataclasses.replace(bucket.contexts[row], step=step, stage=stage)
        self._bucket, self._row, self._alone = bucket, row, alone
        self._residual = table.part("residual", row)

    def read(self) -> Array:
        """The float32 values to encode, with momentum and residual. Call it once, and do not
        change them.
        """
        kernels, checksums = self._bucket.kernels, self._bucket.table.checksums
        self._alone.checksums = None if checksums is None else checksums[self._row :][:1]
        if self._residual is not None:
            kernels.accumulate(self._alone)
            return self._residual[:]
        values = kernels.empty(self.size)
        kernels.encode(FLOATS, self._alone, kernels.bitcast(values, "uint8"))
        return values

    @property
    def feeds_back(self) -> bool:
        """Whether `subtract` does anything."""
        return self._residual is not None

    def subtract(self, sent: Array) -> None:
        """After `read`, take what the payload stands for out of the residual."""
        if self._residual is not None:
            self._residual -= sent

    def write(self, mean: Array) -> None:
        """Deliver the decoded mean."""
        bucket, kernels = self._bucket, self._bucket.kernels
        if tuple(mean.shape) != (self.size,):
            raise ValueError(f"a mean of {self.size} values cannot have shape {mean.shape}")
        payloads = kernels.bitcast(kernels.cast(mean, "float32"), "uint8")[None]
        bucket.finite = kernels.decode(FLOATS, self._alone, payloads) & bucket.finite
