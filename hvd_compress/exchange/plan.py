"""How one codec sends one list of tensors: what is exact, the buckets, and their exchanges."""

from __future__ import annotations

import fnmatch

from ..codecs import Codec, ExactCodec, PowerSGDCodec
from ..feedback import TensorSpec
from ..options import Options, exchanges_of
from ..stats import Account, TensorStats
from .buckets import Bucket, FusedBucket, PlainBucket, Segment, ShardedBucket, Site
from .layout import Piece, fill
from .lowrank import LowRankBucket

EXACT = ExactCodec()
_MOST_RANKS_TO_GATHER = 4
_SMALL_VALUES = 1 << 13
# Horovod counts an allgather's bytes in a C int. A payload is at most twice its dense bytes.
_MOST_GATHERED_BYTES = 1 << 29


def choose_exchange(codec: Codec, wanted: str, ranks: int) -> str:
    allowed = exchanges_of(codec)
    if wanted in allowed:
        return wanted
    few = ranks <= _MOST_RANKS_TO_GATHER
    order = "allreduce", *(("gather", "sharded") if few else ("sharded", "gather"))
    return next(name for name in order if name in allowed)


def exact_reason(spec: TensorSpec, options: Options) -> str | None:
    """Why the options keep a tensor from the codec. Its dtype plays no part."""
    names = spec.key, spec.alias or spec.key
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.exclude for name in names):
        return "excluded"
    return "small" if 4 * spec.size < options.min_bytes else None


class Plan:
    """`why` is the reason to show in the stats if `codec` is EXACT."""

    def __init__(self, site: Site, name: str, options: Options, codec: Codec, why: str) -> None:
        self.codec = codec
        self._site, self._name = site, name
        self._exchange = choose_exchange(codec, options.exchange, site.ranks)
        gathering = site.ranks if self._exchange == "gather" else 2
        self._capacity = min(options.bucket_bytes, _MOST_GATHERED_BYTES // gathering) // 4
        self._reasons = {
            index: why if codec is EXACT else exact_reason(channel.spec, options)
            for index, channel in enumerate(site.channels)
        }
        self.buckets: list[Bucket] = []
        self._add_coded()
        for group in fill(self._pieces(exact=True), self._capacity, split=True):
            if sum(piece.size for piece in group) < _SMALL_VALUES * len(group):
                self.buckets.append(FusedBucket(site, EXACT, self._next_name(), group))
            else:
                self.buckets.append(PlainBucket(site, EXACT, self._next_name(), group, summed=True))
        # Tensors are listed in the order that their gradients are expected.
        self.buckets.sort(key=lambda bucket: bucket.segments[-1].tensor)

        self.segments: list[list[tuple[int, Segment]]] = [[] for _ in site.channels]
        self._served: list[dict[int, int]] = [{} for _ in site.channels]
        for index, bucket in enumerate(self.buckets):
            for segment in bucket.segments:
                self.segments[segment.tensor].append((index, segment))
            for segment in bucket.served if isinstance(bucket, ShardedBucket) else ():
                self._served[segment.tensor][segment.ctx.offset] = segment.size
        self._feedback = bool(options.ef) and codec.name != EXACT.name
        self.account = self._make_account()

    def take_over(self) -> None:
        """Fit the tensors' state to this plan."""
        for index, channel in enumerate(self._site.channels):
            channel.adopt()
            channel.feeds_back = self._feedback and not self._reasons[index]
            channel.serve(self._served[index] if channel.feeds_back else {})

    def _next_name(self) -> str:
        return f"{self._name}.{len(self.buckets)}"

    def _pieces(self, exact: bool) -> list[Piece]:
        return [
            Piece(index, 0, channel.spec.size)
            for index, channel in enumerate(self._site.channels)
            if bool(self._reasons[index]) == exact
        ]

    def _add_coded(self) -> None:
        site, codec = self._site, self.codec
        if isinstance(codec, PowerSGDCodec):
            self._add_low_rank(codec)
            return
        for group in fill(self._pieces(exact=False), self._capacity, codec.splittable):
            if self._exchange == "sharded":
                self.buckets.append(ShardedBucket(site, codec, self._next_name(), group))
            else:
                summed = self._exchange == "allreduce"
                self.buckets.append(PlainBucket(site, codec, self._next_name(), group, summed))

    def _add_low_rank(self, codec: PowerSGDCodec) -> None:
        thin = "not worth factoring"
        for tensor, _, size in [] if codec.batched else self._pieces(exact=False):
            if not codec._matrix(size, self._site.channels[tensor].spec.shape):
                self._reasons[tensor] = thin
        for group in fill(self._pieces(exact=False), self._capacity, split=False):
            if codec.batched and not codec._matrix(sum(piece.size for piece in group), None):
                self._reasons.update((piece.tensor, thin) for piece in group)
            else:
                self.buckets.append(LowRankBucket(self._site, codec, self._next_name(), group))

    def _make_account(self) -> Account:
        account, ranks = Account(), self._site.ranks
        coded = f"{self.codec.name}, {self._exchange}"
        for index, channel in enumerate(self._site.channels):
            reason = self._reasons[index]
            account.tensors[channel.spec.key] = TensorStats(
                method=f"exact: {reason}" if reason else coded,
                dense_bytes=channel.spec.nbytes * 2 * (ranks - 1) / ranks,
                wire_bytes=sum(s.length * s.bucket.traffic for _, s in self.segments[index]),
            )
        for bucket in self.buckets:
            padding = bucket.payload_bytes - sum(segment.length for segment in bucket.segments)
            account.overhead += padding * bucket.traffic
            account.messages += bucket.rounds if ranks > 1 else 0
        return account
