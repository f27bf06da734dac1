"""What all reducers share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..codecs import Bucket, Codec, Context
from ..kernels import Array, Finite, Kernels, Squares, Table, Tensors
from ..transport.group import Collective, Group, Rounds
from .errors import encode_sampling

#: The handle of a mean that has arrived. Calling it writes the mean, and says if that is finite.
Mean = Callable[[], Finite]


@dataclasses.dataclass(frozen=True, eq=False)
class BucketPlan:
    """One bucket as plain data. `pieces` has rows of `kernels.PIECE`."""

    exchange: str
    codec: Codec
    pieces: np.ndarray
    #: For each piece. In a sharded bucket `rank` is the piece's owner, and otherwise 0.
    contexts: Sequence[Context]
    payload_bytes: int


@dataclasses.dataclass
class StepNotes:
    """What reducers leave with a step, to keep if it is committed."""

    #: By tensor, in the steps that sample the error.
    errors: dict[int, Squares] | None = None
    #: PowerSGD's next warm starts, by tensor.
    factors: dict[int, Array] = dataclasses.field(default_factory=dict)


class Memory(Protocol):
    """The tensors that a reducer works on: an exchange's arenas, or one rank's part of a bucket."""

    tensors: Tensors

    def warm_factor(self, index: int) -> Array | None: ...


def message(group: Group, kernels: Kernels, kind: str, name: str, size: int) -> Collective:
    return Collective(group, kind, name, kernels.zeros(size, "uint8"))


class Reducer:
    """`reduce` reads the gradients, and leaves them as they are until its result is called.

    A reducer keeps nothing of a step. To chain two, write the first one's mean and run the second.
    """

    #: What `reduce` yields, in order.
    collectives: Sequence[Collective]
    #: The pieces that this rank encodes a second time.
    shard_pieces: Table | None = None
    #: With two levels, the pieces of its host's mean that this rank encodes.
    host_pieces: Table | None = None

    def __init__(
        self, plan: BucketPlan, group: Group, kernels: Kernels, arenas: Memory, name: str
    ) -> None:
        self.plan, self._codec, self._group, self._kernels = plan, plan.codec, group, kernels
        contexts = [dataclasses.replace(ctx, rank=group.rank) for ctx in plan.contexts]
        #: This rank's gradients.
        self.bucket = Bucket(kernels, Table(arenas.tensors, plan.pieces), contexts)
        self._arenas = arenas
        self._prepare(name)

    def _prepare(self, name: str) -> None:
        """Make the collectives, with names that begin with this one."""
        raise NotImplementedError

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        raise NotImplementedError

    def _encode(self, notes: StepNotes, payload: Array) -> None:
        if notes.errors is not None and self._codec.name != "none":
            notes.errors.update(encode_sampling(self._codec, self.bucket, payload))
        else:
            self._codec.encode_bucket(self.bucket, payload)

    def _mean(self, bucket: Bucket, payloads: Array) -> Mean:
        def write() -> Finite:
            bucket.finite = True
            self._codec.decode_bucket(bucket, payloads)
            return bucket.finite

        return write
