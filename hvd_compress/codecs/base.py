"""What every codec offers, and the generic path that users' own codecs take."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import math
from typing import Any

import numpy as np

from ..kernels import Array, CorruptPayload, Finite, Kernels, Native, default_threads

# Ranks compare this before they exchange. Raise it when any payload or message changes.
WIRE_VERSION = 1
_MASK = (1 << 64) - 1


@dataclasses.dataclass
class Context:
    """Which values are being coded. Seeded codecs draw from it, so decode with an equal one."""

    key: str = ""  # the tensor's name
    offset: int = 0  # of this piece in the flattened tensor
    shape: tuple[int, ...] | None = None  # of the whole tensor
    step: int = 0
    rank: int = 0  # that encodes
    stage: int = 0  # 1 when a shard's mean is encoded again


@functools.lru_cache(maxsize=1 << 16)
def _name_key(seed: int, name: str, salt: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{salt}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class Codec:
    """Floats to bytes and back.

    A codec of your own sets `name` and defines `packed_size`, `pack` and `unpack`. Each argument
    of its constructor is an option, kept in an attribute of the same name.
    """

    name = ""
    #: Whether the expected result differs from the input, so that feedback is the default.
    biased = True
    #: "allreduce" needs a payload of `wire_dtype` values that decodes linearly.
    exchanges: tuple[str, ...] = ("gather", "sharded")
    #: Whether a tensor may be coded in pieces. The sharded exchange needs that.
    splittable = True
    rounds = 1

    # The rest is set by the built-in codecs and by the compressor.
    default_min_bytes = 65536
    wire_dtypes: tuple[str, ...] = ("float32",)
    wire_dtype = "float32"
    on_device = False
    seed = 0
    threads: int | None = None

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
        """The length of what `encode` gives for `size` values."""
        return self._size(size, ctx or Context()) if size else 0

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
            x = np.require(x, np.float32, ["C", "A"])
            with np.errstate(all="ignore"):
                self._encode(self._kernels(), x, residual, 1.0, 1.0, payload, ctx)
        return payload

    def decode(
        self,
        payload: np.ndarray | bytes,
        size: int,
        out: np.ndarray | None = None,
        ctx: Context | None = None,
    ) -> np.ndarray:
        """The `size` float32 values of a payload. A malformed one raises ValueError."""
        ctx = ctx or Context()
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
                self._decode(self._kernels(), np.ascontiguousarray(payload)[None], 0, out, ctx)
        return out

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"{self.name}({options})" if options else self.name

    @classmethod
    def _option_names(cls) -> list[str]:
        parameters = inspect.signature(cls).parameters.values()
        return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names()}

    def _kernels(self) -> Kernels:
        return Native(self.threads or default_threads())

    def _key(self, ctx: Context, salt: int = 0) -> int:
        """64 bits from the seed, name, step and stage, by SplitMix64."""
        z = _name_key(self.seed, ctx.key, salt) + (2 * ctx.step + ctx.stage) * 0x9E3779B97F4A7C15
        z &= _MASK
        z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
        return z ^ (z >> 31)

    # The engine's interface, which the built-in codecs override with fused kernels. On the generic
    # path a payload starts with a float32 that is NaN if the input was not finite, else 0.

    #: The share of the residual that the engine offers to each encoding.
    _release = 1.0

    def _use_feedback(self) -> None:
        """Called once if the compressor feeds this codec's error back."""

    def _size(self, size: int, ctx: Context) -> int:
        return 4 + self.packed_size(size, ctx)

    def _encode(
        self,
        kernels: Kernels,
        x: Array,
        residual: Array | None,
        carry: float,
        release: float,
        payload: Array,
        ctx: Context,
    ) -> None:
        """Fill `payload`, and leave in `residual` the unsent part of x + carry residual."""
        payload[:] = 0
        if not kernels.accumulate(x, residual, carry):
            payload[:4] = np.array([math.nan], np.float32).view(np.uint8)
            return
        source = (x if residual is None else residual).view()
        source.flags.writeable = False
        packed = np.ascontiguousarray(self.pack(source, ctx)).reshape(-1).view(np.uint8)
        if packed.size != payload.size - 4:
            raise ValueError(
                f"{type(self).__name__}.pack gave {packed.size} bytes for {x.size} values, "
                f"but packed_size says {payload.size - 4}"
            )
        payload[4:] = packed
        if residual is not None:
            residual -= self._unpack(payload, x.size, ctx)

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        """Write the mean of the payloads at column `start`. Several rows come in rank order."""
        out[:] = 0
        for rank, row in enumerate(rows[:, start : start + self._size(out.size, ctx)]):
            sender = dataclasses.replace(ctx, rank=rank) if len(rows) > 1 else ctx
            out += self._unpack(row, out.size, sender)
        out /= len(rows)
        return kernels.accumulate(out, None, 0)

    def _unpack(self, payload: np.ndarray, size: int, ctx: Context) -> np.ndarray:
        if payload[:4].any():
            return np.full(size, math.nan, np.float32)
        values = np.asarray(self.unpack(payload[4:].copy(), size, ctx), np.float32)
        if values.shape != (size,):
            raise ValueError(f"{type(self).__name__}.unpack gave {values.shape}, not ({size},)")
        return values


def _check_target(name: str, array: np.ndarray, size: int) -> np.ndarray:
    fits = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.shape == (size,)
    if not (fits and array.flags.carray):
        raise ValueError(f"{name} must be a writable, contiguous float32 array of shape ({size},)")
    return array
