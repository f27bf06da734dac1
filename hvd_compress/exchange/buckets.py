"""The gather, sharded and allreduce exchanges of a one-round codec."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..codecs import Codec, Context
from ..feedback import Channel
from ..kernels import WIDTHS, Array, Finite, Kernels
from .layout import Piece, deal
from .scheduler import Rounds
from .transport import Collective


@dataclasses.dataclass(frozen=True)
class Site:
    """What the buckets of one plan share."""

    kernels: Kernels
    channels: Sequence[Channel]
    rank: int
    ranks: int


class Segment:
    """A piece of a tensor and its bytes in a bucket's payload."""

    __slots__ = ("bucket", "channel", "ctx", "length", "payload", "size", "span", "start", "tensor")

    def __init__(self, bucket: Bucket, piece: Piece, start: int) -> None:
        self.bucket, self.tensor, self.size, self.start = bucket, piece.tensor, piece.size, start
        self.channel = bucket.site.channels[piece.tensor]
        spec = self.channel.spec
        self.ctx = Context(spec.key, piece.offset, spec.shape, rank=bucket.site.rank)
        self.span = (
            None if piece.size == spec.size else slice(piece.offset, piece.offset + piece.size)
        )
        self.length = bucket.segment_bytes(self)
        self.payload: Array = None

    def of(self, array: Array) -> Array:
        """This piece of one of its tensor's arrays."""
        return array if self.span is None or array is None else array[self.span]


class Bucket:
    """`put` each segment, run `exchange`, and `decode` what that returns."""

    rounds = 1
    #: Bytes that a rank sends for each byte of payload.
    traffic: float
    payload_bytes: int

    def __init__(self, site: Site, codec: Codec) -> None:
        self.site, self.codec = site, codec
        self.segments: list[Segment] = []

    def segment_bytes(self, segment: Segment) -> int:
        return self.codec._size(segment.size, segment.ctx)

    def put(self, segment: Segment, step: int) -> None:
        channel, of = segment.channel, segment.of
        segment.ctx.step = step
        self.codec._encode(
            self.site.kernels, of(channel.x), of(channel.residual), channel.carry,
            self.codec._release, segment.payload, segment.ctx,
        )  # fmt: skip

    def sample(self, segment: Segment, step: int) -> tuple[Array, Array] | None:
        """`put`, and give the squares of the coding error and of what was coded."""
        channel, kernels = segment.channel, self.site.kernels
        error = segment.of(channel.x) * 1
        if channel.residual is not None:
            error += segment.of(channel.residual) * (self.codec._release * channel.carry)
        size = square(kernels, error)
        self.put(segment, step)
        sent = kernels.empty(segment.size)
        self.codec._decode(kernels, segment.payload[None], 0, sent, segment.ctx)
        error -= sent
        return square(kernels, error), size

    def exchange(self) -> Rounds:
        raise NotImplementedError

    def decode(self, rows: Array) -> Finite:
        kernels, decode, finite = self.site.kernels, self.codec._decode, True
        for s in self.segments:
            finite = decode(kernels, rows, s.start, s.of(s.channel.out), s.ctx) & finite
        return finite

    def _lay(self, pieces: Sequence[Piece]) -> tuple[list[Segment], int]:
        """Segments one after another from byte 0, each on a multiple of 4, and their end."""
        segments, end = [], 0
        for piece in pieces:
            segments.append(Segment(self, piece, end))
            end += round_up(segments[-1].length, 4)
        self.segments += segments
        return segments, end

    def _bind(self, buffer: Array) -> None:
        self.payload_bytes = len(buffer)
        for segment in self.segments:
            segment.payload = buffer[segment.start : segment.start + segment.length]


class Gathering:
    """Every rank gets every rank's buffer, as rows to average."""

    rounds = 1

    def __init__(self, site: Site, name: str, size: int) -> None:
        self.buffer = site.kernels.zeros(size, "uint8")
        self.traffic = site.ranks - 1.0
        self._ranks = site.ranks
        self._collective = Collective("allgather", name, self.buffer)

    def run(self) -> Rounds:
        return (yield self._collective).reshape(self._ranks, -1)


class Sharding:
    """Each rank gets one shard of every rank's buffer and sends back a shard of `self.reply`."""

    rounds = 2

    def __init__(self, site: Site, name: str, shard_bytes: int) -> None:
        self.buffer = site.kernels.zeros(shard_bytes * site.ranks, "uint8")
        self.reply = site.kernels.zeros(shard_bytes, "uint8")
        self.traffic = 2 * (site.ranks - 1) / site.ranks
        self._site = site
        self._scatter = Collective("alltoall", name + ".shard", self.buffer)
        self._gather = Collective("allgather", name + ".mean", self.reply)

    def scatter(self) -> Rounds:
        return (yield self._scatter).reshape(self._site.ranks, -1)

    def gather(self) -> Rounds:
        return (yield self._gather).reshape(1, -1)


class Summing(Sharding):
    """An allreduce of `dtype` values that sums in float32, in rank order."""

    def __init__(self, site: Site, name: str, size: int, dtype: str) -> None:
        super().__init__(site, name, round_up(size, 4 * site.ranks) // site.ranks)
        self._dtype = dtype

    def run(self) -> Rounds:
        kernels, rows = self._site.kernels, (yield from self.scatter())
        if self._dtype == "float32":
            kernels.mean(self._dtype, rows, 0, kernels.bitcast(self.reply, "float32"))
        else:
            mean = kernels.empty(len(self.reply) // WIDTHS[self._dtype])
            kernels.mean(self._dtype, rows, 0, mean)
            kernels.narrow(self._dtype, mean, self.reply)
        return (yield from self.gather())


def allreducing(site: Site, name: str, size: int, dtype: str) -> Gathering | Summing:
    """At two ranks a gather sends no more than an allreduce, in half the rounds."""
    return Gathering(site, name, size) if site.ranks <= 2 else Summing(site, name, size, dtype)


class PlainBucket(Bucket):
    """Gather and allreduce: payloads are encoded once."""

    def __init__(
        self, site: Site, codec: Codec, name: str, pieces: list[Piece], summed: bool
    ) -> None:
        super().__init__(site, codec)
        _, size = self._lay(pieces)
        self._route = (
            allreducing(site, name, size, codec.wire_dtype)
            if summed
            else Gathering(site, name, size)
        )
        self.rounds, self.traffic = self._route.rounds, self._route.traffic
        self._bind(self._route.buffer)

    def exchange(self) -> Rounds:
        return self._route.run()


class FusedBucket(PlainBucket):
    """Small tensors sent exactly. Copying one costs less than a call of a kernel does."""

    def __init__(self, site: Site, codec: Codec, name: str, pieces: list[Piece]) -> None:
        super().__init__(site, codec, name, pieces, summed=True)
        self._values = site.kernels.bitcast(self._route.buffer, "float32")
        for segment in self.segments:
            segment.payload = self._values[segment.start // 4 :][: segment.size]

    def put(self, segment: Segment, step: int) -> None:
        segment.payload[:] = segment.of(segment.channel.x)

    def decode(self, rows: Array) -> Finite:
        finite = self.site.kernels.mean("float32", rows, 0, self._values)
        for segment in self.segments:
            segment.of(segment.channel.out)[:] = segment.payload
        return finite


class ShardedBucket(Bucket):
    """Each rank averages one shard and encodes it again, with a second residual."""

    rounds = 2

    def __init__(self, site: Site, codec: Codec, name: str, pieces: list[Piece]) -> None:
        super().__init__(site, codec)
        laid = [self._lay(shard) for shard in deal(pieces, site.ranks)]
        size = max(end for _, end in laid)
        self._shards = [segments for segments, _ in laid]
        for owner, segments in enumerate(self._shards):
            for segment in segments:
                segment.start += owner * size
        self.served = self._shards[site.rank]
        self._route = Sharding(site, name, size)
        self.traffic = self._route.traffic
        self._bind(self._route.buffer)

    def exchange(self) -> Rounds:
        rows = yield from self._route.scatter()
        kernels, codec, reply = self.site.kernels, self.codec, self._route.reply
        for s in self.served:
            mean, start = s.of(s.channel.out), s.start % len(reply)
            codec._decode(kernels, rows, start, mean, s.ctx)
            codec._encode(
                kernels, mean, s.channel.shard(s.ctx.offset, s.size), s.channel.carry,
                codec._release, reply[start : start + s.length], _second(s.ctx, self.site.rank),
            )  # fmt: skip
        return (yield from self._route.gather())

    def decode(self, rows: Array) -> Finite:
        kernels, decode, finite = self.site.kernels, self.codec._decode, True
        for owner, segments in enumerate(self._shards):
            for s in segments:
                out = s.of(s.channel.out)
                finite = decode(kernels, rows, s.start, out, _second(s.ctx, owner)) & finite
        return finite


def _second(ctx: Context, owner: int) -> Context:
    return Context(ctx.key, ctx.offset, ctx.shape, ctx.step, owner, 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def square(kernels: Kernels, x: Array) -> Array:
    """The squared norm. Unlike a dot product, this starts no BLAS threads."""
    return kernels.xp.einsum("i,i", x, x)
