"""Two thin factors from one step of power iteration.

With M a rank's matrix: P = mean(M Q), orthonormalise P, Q = mean(M^T P), result P Q^T. The means
are the exchange's job. Factors are held transposed, with `rank` rows, as `left` and `right`.
"""

from __future__ import annotations

import math

from .. import validation
from ..kernels import WIDTHS, Array, Finite, Kernels
from ..kernels.portable_blocks import random_bits
from .base import Codec, Context
from .cast import ExactCodec

_EXACT = ExactCodec()


class PowerSGDCodec(Codec):
    """`encode` and `decode` do one rank's cold iteration on the matrix that `ctx.shape` names.

    What is not worth factoring is sent exactly.
    """

    name = "powersgd"
    exchanges = ("allreduce",)
    splittable = False
    rounds = 2
    wire_dtypes = tuple(WIDTHS)
    on_device = True

    def __init__(self, rank: int = 4, warm_start: bool = True, batched: bool = False) -> None:
        self.rank = validation.integer("rank", rank, 1)
        self.warm_start = validation.flag("warm_start", warm_start)
        self.batched = validation.flag("batched", batched)

    def _matrix(self, size: int, shape: tuple[int, ...] | None) -> tuple[int, int] | None:
        """Height and width, or None unless factoring at least halves the size.

        A tensor is folded where that gives the smallest factors, which suits the convolution
        layouts of both frameworks. Without a shape, the values are padded to a square.
        """
        if not size:
            return None
        if self.batched or shape is None:
            height = width = math.isqrt(size - 1) + 1
        elif math.prod(shape) != size:
            raise ValueError(f"PowerSGD takes whole tensors: {size} values are not shape {shape}")
        else:
            heights = (math.prod(shape[:axis]) for axis in range(len(shape) + 1))
            height = min(heights, key=lambda height: height + size // height)
            width = size // height
        return (height, width) if 2 * self.rank * (height + width) <= size else None

    def _start(self, kernels: Kernels, warm: Array | None, width: int, ctx: Context) -> Array:
        """An orthonormal right factor: the warm one, or a random one that all ranks share."""
        size = self.rank * width
        if warm is not None and len(warm) == size:
            right = warm.reshape(self.rank, width) * 1
        else:
            random = random_bits(kernels.arange(size), self._key(ctx)) >> 8
            right = (kernels.cast(random, "float32") - (2**23 - 0.5)).reshape(self.rank, width)
        kernels.orthonormalize(right)
        return right

    def _project(
        self, kernels: Kernels, factor: Array, matrix: Array, first: bool, payload: Array
    ) -> None:
        """Write this rank's part of the left factor if `first`, else of the right one."""
        product = kernels.matmul(factor, matrix, transpose=first)
        kernels.narrow(self.wire_dtype, product.reshape(-1), payload)

    def _factor(self, kernels: Kernels, rows: Array, start: int, length: int) -> Array:
        """The mean of the factors at column `start`."""
        factor = kernels.empty(self.rank * length)
        kernels.mean(self.wire_dtype, rows, start, factor)
        return factor.reshape(self.rank, length)

    def _factor_bytes(self, length: int) -> int:
        return self.rank * length * WIDTHS[self.wire_dtype]

    def _size(self, size: int, ctx: Context) -> int:
        sides = self._matrix(size, ctx.shape)
        return self._factor_bytes(sum(sides)) if sides else _EXACT._size(size, ctx)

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
        sides = self._matrix(len(x), ctx.shape)
        if not sides:
            return _EXACT._encode(kernels, x, residual, carry, release, payload, ctx)
        kernels.accumulate(x, residual, carry)
        flat = kernels.zeros(math.prod(sides))
        flat[: len(x)] = x if residual is None else residual
        matrix, split = flat.reshape(sides), self._factor_bytes(sides[0])
        right = self._start(kernels, None, sides[1], ctx)
        self._project(kernels, right, matrix, True, payload[:split])
        left = self._left(kernels, payload[None], 0, sides[0])
        self._project(kernels, left, matrix, False, payload[split:])
        if residual is not None:
            self._decode(kernels, payload[None], 0, flat[: len(x)], ctx)
            residual -= flat[: len(x)]

    def _left(self, kernels: Kernels, rows: Array, start: int, height: int) -> Array:
        left = self._factor(kernels, rows, start, height)
        kernels.orthonormalize(left)
        return left

    def _decode(
        self, kernels: Kernels, rows: Array, start: int, out: Array, ctx: Context
    ) -> Finite:
        sides = self._matrix(len(out), ctx.shape)
        if not sides:
            return _EXACT._decode(kernels, rows, start, out, ctx)
        left = self._left(kernels, rows, start, sides[0])
        right = self._factor(kernels, rows, start + self._factor_bytes(sides[0]), sides[1])
        flat = kernels.empty(math.prod(sides))
        finite = kernels.expand(left, right, None, flat)
        out[:] = flat[: len(out)]
        return finite
