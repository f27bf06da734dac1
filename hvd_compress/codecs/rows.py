"""One rank's message for a sparse gradient: the rows that it has touched, and their numbers.

Only those rows are coded, so all others stay exactly zero. There is no feedback, since a row may
never come again. Each row is first scaled by a power of two, or a frequent token's noise would
swamp the rare ones in its block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .base import Codec, configured
from .bucket import Context
from .cast import ExactCodec
from .onebit import OneBitCodec
from .quantize import QuantizeCodec
from .sketch import SketchCodec

# A message starts with the number of rows, and the step whose draws coded them.
_HEAD, _NOT_CODED = np.dtype("<i8"), -1
_ZERO_ROW = -128
# Two bits with a least-squares step keep this share of Gaussian values, and no feedback adds more.
_TWO_BIT_SHARE = 0.881


def codec_for_rows(codec: Codec) -> Codec | None:
    """None if this codec would lose gradient without feedback, or codes nothing.

    The codecs of few bits give way to two, since one bit without feedback costs much accuracy.
    """
    if _has_two_bits(codec) or isinstance(codec, (OneBitCodec, SketchCodec)):
        rotated = QuantizeCodec(2, rotate=True)
        return configured(rotated, codec.seed, codec.threads, codec.wire_dtype, False)
    return None if codec.traits.delays or isinstance(codec, ExactCodec) else codec


def _has_two_bits(codec: Codec) -> bool:
    return isinstance(codec, QuantizeCodec) and codec.bits == 2


class Rows:
    """The messages of one weight. `codec` is the same on all ranks."""

    def __init__(self, codec: Codec | None, key: str, shape: tuple[int, ...]) -> None:
        self._codec, self._key, self._width = codec, key, math.prod(shape[1:])
        self._number = np.min_scalar_type(shape[0]).newbyteorder("<")

    def pack(
        self, values: np.ndarray, numbers: np.ndarray, rank: int, step: int | None
    ) -> tuple[np.ndarray, bool]:
        """The message, and whether it is coded. Without a `step` the rows are sent as they are."""
        rows, codec = values.reshape(len(numbers), self._width), self._codec
        body = [rows]
        if codec and step is not None and len(rows) + codec.payload_size(rows.size) < rows.nbytes:
            sizes = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float) / self._width)
            if np.isfinite(sizes).all():  # An infinity must not spread to its block.
                powers = np.where(sizes, np.frexp(sizes)[1].clip(-126, 126), _ZERO_ROW)
                scaled = np.ldexp(rows, -powers[:, None]).ravel()
                body = [powers.astype(np.int8), codec.encode(scaled, ctx=self._context(rank, step))]
        head = np.array([len(rows), step if len(body) > 1 else _NOT_CODED], _HEAD)
        parts = head, numbers.astype(self._number), *body
        return np.concatenate([part.ravel().view(np.uint8) for part in parts]), len(body) > 1

    def unpack(self, messages: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows and their numbers from each rank's message, which follow one another."""

        def take(dtype: np.dtype | str, count: int) -> np.ndarray:
            nonlocal messages
            own, messages = np.split(messages, [count * np.dtype(dtype).itemsize])
            return own.view(dtype)

        rank = 0
        while len(messages):
            count, step = take(_HEAD, 2).tolist()
            numbers, size = take(self._number, count), count * self._width
            if step == _NOT_CODED or self._codec is None:
                rows = take("<f4", size).reshape(count, self._width)
            else:
                powers, payload = take("i1", count), take("u1", self._codec.payload_size(size))
                scaled = self._codec.decode(payload.copy(), size, ctx=self._context(rank, step))
                gains = np.ldexp(np.float32(1), powers) * (powers != _ZERO_ROW)
                gains /= _TWO_BIT_SHARE if _has_two_bits(self._codec) else 1
                rows = scaled.reshape(count, self._width) * gains[:, None]
            yield rows, numbers.astype(np.int64)
            rank += 1

    def _context(self, rank: int, step: int) -> Context:
        """Ranks draw apart, so that their errors average out."""
        return Context(f"{self._key}@{rank}", step=step, rank=rank)
