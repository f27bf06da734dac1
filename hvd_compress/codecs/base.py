"""The contract of every codec, and its adapter for codecs that only `pack` and `unpack`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..kernels import (
    BLOCK,
    FLOATS,
    Array,
    CorruptPayload,
    Format,
    Kernels,
    Native,
    Table,
    Tensors,
    default_threads,
    make_pieces,
)
from ..kernels.formats import split_mix
from .bucket import Bucket, Context

C = TypeVar("C", bound="Codec")


@functools.lru_cache(maxsize=1 << 16)
def _name_seed(seed: int, name: str, salt: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{salt}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class Traits(NamedTuple):
    """What the rest of the package must know of a built-in codec. Others have these defaults."""

    #: How the kernels code its values, or hand them to it.
    format: Format = FLOATS
    default_exchange: str = "auto"
    #: The share of the residual that is offered to each encoding.
    feedback_rate: float = 1.0
    #: How many times its noise raises a gradient's mean square, in each of the two stages.
    noise_inflation: tuple[float, float] = (1, 1)
    #: Whether the size of the decoded values is unrelated to that of the input.
    drops_scale: bool = False
    #: Whether its residual holds gradient that is still due, and not only rounding noise.
    delays: bool = True


class Codec:
    """Floats to bytes and back. A codec is a value: nothing writes to it once it is made.

    A codec of your own sets `name`, and defines either `packed_size`, `pack` and `unpack`, or
    `payload_size`, `encode_bucket` and `decode_bucket`. Each argument of its constructor is an
    option, kept in an attribute of the same name.
    """

    name = ""
    #: Whether the expected result differs from the input, so that feedback is the default.
    biased = True
    #: "allreduce" needs a payload of `wire_dtype` values that decodes linearly.
    exchanges: tuple[str, ...] = ("gather", "sharded")
    #: Whether a tensor may be coded in pieces. The sharded exchange needs that.
    splittable = True

    # Only the built-in codecs change these.
    default_min_bytes: int | str = "auto"
    wire_dtypes: tuple[str, ...] = ("float32",)
    on_device = False

    # A compressor's copy of the codec has these from the shared options.
    wire_dtype = "float32"
    seed = 0
    threads: int | None = None
    feeds_back: bool | None = None

    @property
    def traits(self) -> Traits:
        return Traits()

    def packed_size(self, size: int, ctx: Context) -> int:
        """How many bytes `pack` gives for `size` values. It cannot depend on step or rank."""
        raise NotImplementedError(f"{type(self).__name__} must define packed_size(size, ctx)")

    def pack(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """An array whose bytes stand for x, which is flat, float32, finite and not empty."""
        raise NotImplementedError(f"{type(self).__name__} must define pack(x, ctx)")

    def unpack(self, packed: np.ndarray, size: int, ctx: Context) -> np.ndarray:
        """The `size` values that these uint8 bytes stand for."""
        raise NotImplementedError(f"{type(self).__name__} must define unpack(packed, size, ctx)")

    def rng(self, ctx: Context, per_rank: bool = False) -> np.random.Generator:
        """A generator for this piece and step: the same on all ranks, unless `per_rank`."""
        return np.random.default_rng([self._key(ctx, ctx.rank + 1 if per_rank else 0), ctx.offset])

    def payload_size(self, size: int, ctx: Context | None = None) -> int:
        """The length of the payload for `size` values. It cannot depend on step or rank."""
        return 4 + self.packed_size(size, ctx or Context()) if size else 0

    def encode_bucket(self, bucket: Bucket, payload: Array) -> None:
        """Fill each piece's span of `payload`. A value that is not finite must reach the mean.

        Here a span starts with a float32 that is NaN for such a piece and else 0.
        """
        for piece in bucket:
            x, own = piece.read(), payload[piece.span]
            own[:] = 0
            if not np.isfinite(x).all():
                own[:4] = np.array([math.nan], np.float32).view(np.uint8)
                continue
            x.flags.writeable = False
            packed = np.ascontiguousarray(self.pack(x, piece.ctx)).reshape(-1).view(np.uint8)
            if packed.size != own.size - 4:
                raise ValueError(
                    f"{type(self).__name__}.pack gave {packed.size} bytes for {x.size} values, "
                    f"but packed_size says {own.size - 4}"
                )
            own[4:] = packed
            if piece.feeds_back:
                piece.subtract(self._unpack(own, piece.size, piece.ctx))

    def decode_bucket(self, bucket: Bucket, payloads: Array) -> None:
        """Write each piece's mean. `payloads` has a row for each rank, or one for them all."""
        for piece in bucket:
            total = np.zeros(piece.size, np.float32)
            for rank, own in enumerate(payloads[:, piece.span]):
                sender = rank if len(payloads) > 1 else piece.ctx.rank
                total += self._unpack(own, piece.size, dataclasses.replace(piece.ctx, rank=sender))
            total /= len(payloads)
            piece.write(total)

    def recode_bucket(self, bucket: Bucket, payloads: Array, reply: Array) -> None:
        """Average the payloads of a shard and encode that into `reply`. Overriding is optional."""
        means = bucket.table.scratch(bucket.kernels)
        self.decode_bucket(bucket.with_table(means), payloads)
        self.encode_bucket(bucket.with_table(bucket.table.second_stage(means)), reply)

    def encode(
        self, x: np.ndarray, residual: np.ndarray | None = None, ctx: Context | None = None
    ) -> np.ndarray:
        """The uint8 payload for a flat array of floats, which is left unchanged.

        With `residual`, encode x + residual and leave in `residual` what the payload lacks.
        """
        x, ctx = np.asarray(x), ctx or Context()
        if x.ndim != 1 or not (x.dtype.kind == "f" or x.dtype.name == "bfloat16"):
            raise ValueError(f"x must be flat floats, not {x.dtype} of shape {x.shape}")
        if residual is not None:
            _check_target("residual", residual, x.size)
            if np.shares_memory(x, residual):
                raise ValueError("residual must not share memory with x")
        payload = np.empty(self.payload_size(x.size, ctx), np.uint8)
        if x.size:
            bucket = bucket_of(self, self._kernels(), np.require(x, np.float32, ["C", "A"]), ctx)
            if residual is not None:
                bucket.table.tensors.bind("residual", [0], [residual])
            with np.errstate(all="ignore"):
                self.encode_bucket(bucket, payload)
        return payload

    def decode(
        self,
        payload: np.ndarray | bytes,
        size: int,
        out: np.ndarray | None = None,
        ctx: Context | None = None,
    ) -> np.ndarray:
        """The `size` float32 values of a payload. A malformed one raises ValueError."""
        size, ctx = int(size), ctx or Context()
        if not isinstance(payload, np.ndarray):
            payload = np.frombuffer(payload, np.uint8)
        expected = self.payload_size(size, ctx)
        if payload.dtype != np.uint8 or payload.shape != (expected,):
            raise CorruptPayload(
                f"{size} values take {expected} bytes of uint8, "
                f"but the payload is {payload.dtype} of shape {payload.shape}"
            )
        out = np.empty(size, np.float32) if out is None else _check_target("out", out, size)
        if size:
            with np.errstate(all="ignore"):
                bucket = bucket_of(self, self._kernels(), out, ctx)
                self.decode_bucket(bucket, np.ascontiguousarray(payload)[None])
        return out

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in options_of(self).items())
        return f"{self.name}({options})" if options else self.name

    def _kernels(self) -> Kernels:
        return Native(self.threads or default_threads())

    def _key(self, ctx: Context, salt: int = 0) -> int:
        """64 bits from the seed, name, step and stage."""
        counter = 2 * int(ctx.step) + int(ctx.stage)
        return split_mix(_name_seed(self.seed, ctx.key, int(salt)), counter)

    def _kernel_salt(self, ctx: Context) -> int:
        """What a kernel's random draws depend on, besides the seed, name, step and stage."""
        return 0

    def _count_column(self, size: int, ctx: Context) -> int:
        """A piece's column `count`."""
        return 0

    def _unpack(self, payload: np.ndarray, size: int, ctx: Context) -> np.ndarray:
        if payload[:4].any():
            return np.full(size, math.nan, np.float32)
        values = np.asarray(self.unpack(payload[4:].copy(), size, ctx), np.float32)
        if values.shape != (size,):
            raise ValueError(f"{type(self).__name__}.unpack gave {values.shape}, not ({size},)")
        return values


# These are functions, since a method's name could be that of an option of a user's codec.


def option_names(kind: type[Codec]) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def options_of(codec: Codec) -> dict[str, Any]:
    return {name: getattr(codec, name) for name in option_names(type(codec))}


def configured(codec: C, seed: int, threads: int | None, wire_dtype: str, ef: bool) -> C:
    """The codec that these shared options make of this one."""
    made = copy.copy(codec)
    vars(made).update(seed=seed, threads=threads, wire_dtype=wire_dtype, feeds_back=ef)
    return made


def table_pieces(codec: Codec, sizes: Sequence[int], contexts: Sequence[Context]) -> np.ndarray:
    """Rows for a table, with all the columns that depend on the codec."""
    return make_pieces(
        size=sizes,
        length=list(map(codec.payload_size, sizes, contexts)),
        count=list(map(codec._count_column, sizes, contexts)),
        first_block=[ctx.offset // BLOCK for ctx in contexts],
        seed=[_name_seed(codec.seed, ctx.key, int(codec._kernel_salt(ctx))) for ctx in contexts],
    )


def bucket_of(codec: Codec, kernels: Kernels, values: Array, ctx: Context) -> Bucket:
    """A bucket whose one piece is this flat array."""
    tensors = Tensors([len(values)])
    tensors.step = int(ctx.step)
    tensors.bind("gradient", [0], [values])
    table = Table(tensors, table_pieces(codec, [len(values)], [ctx]), int(ctx.stage))
    return Bucket(kernels, table, [ctx])


def _check_target(name: str, array: np.ndarray, size: int) -> np.ndarray:
    fits = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.shape == (size,)
    if not (fits and array.flags.carray):
        raise ValueError(f"{name} must be a writable, contiguous float32 array of shape ({size},)")
    return array
