"""Two thin factors from one step of power iteration.

With M a rank's matrix: P = mean(M Q), orthonormalise P, Q = mean(M^T P), result P Q^T. The means
are the reducer's job. Factors are held transposed, with `rank` rows, as `left` and `right`.
"""

from __future__ import annotations

import math

from ..config import validation
from ..kernels import WIDTHS, Array, Kernels, LowRankFormat, Table, Tensors, make_pieces
from ..kernels.reference.blocks import random_bits
from .base import Codec, Traits
from .bucket import Bucket, Context, Piece
from .cast import EXACT

# The size of the values that take the place of zeros in a factor whose rows have length 1.
_PROBE = 2.0**-12


class PowerSGDCodec(Codec):
    """`encode` and `decode` do one rank's cold iteration on the matrix that `ctx.shape` names.

    What is not worth factoring is sent exactly.
    """

    name = "powersgd"
    exchanges = ("allreduce",)
    splittable = False
    wire_dtypes = tuple(WIDTHS)
    on_device = True

    def __init__(self, rank: int = 4, warm_start: bool = True, batched: bool = False) -> None:
        self.rank = validation.integer("rank", rank, 1)
        self.warm_start = validation.flag("warm_start", warm_start)
        self.batched = validation.flag("batched", batched)

    @property
    def traits(self) -> Traits:
        return Traits(LowRankFormat(self.rank))

    def payload_size(self, size: int, ctx: Context | None = None) -> int:
        sides = self.sides(int(size), ctx.shape if ctx else None)
        return self.factor_bytes(sum(sides)) if sides else EXACT.payload_size(size)

    def encode_bucket(self, bucket: Bucket, payload: Array) -> None:
        kernels = bucket.kernels
        for piece in bucket:
            own, x = payload[piece.span], piece.read()
            if sides := self.sides(piece.size, piece.ctx.shape):
                flat, split = kernels.zeros(math.prod(sides)), self.factor_bytes(sides[0])
                flat[: piece.size], matrix = x, flat.reshape(sides)
                right = self.first_factor(kernels, None, sides[1], piece.ctx)
                self.project(kernels, right, matrix, True, own[:split])
                left = self.mean_factor(kernels, own[None], 0, sides[0])
                kernels.orthonormalize(left)
                self.project(kernels, left, matrix, False, own[split:])
            else:
                kernels.narrow("float32", x, own)
            if piece.feeds_back:
                piece.subtract(self._values(kernels, piece, own[None]))

    def decode_bucket(self, bucket: Bucket, payloads: Array) -> None:
        for piece in bucket:
            piece.write(self._values(bucket.kernels, piece, payloads, piece.span.start))

    def _values(self, kernels: Kernels, piece: Piece, rows: Array, start: int = 0) -> Array:
        """What the payloads at column `start` stand for."""
        values = kernels.empty(piece.size)
        if sides := self.sides(piece.size, piece.ctx.shape):
            left = self.mean_factor(kernels, rows, start, sides[0])
            kernels.orthonormalize(left)
            right = self.mean_factor(kernels, rows, start + self.factor_bytes(sides[0]), sides[1])
            expand(kernels, left, right, values)
        else:
            kernels.mean("float32", rows, start, values)
        return values

    def sides(self, size: int, shape: tuple[int, ...] | None) -> tuple[int, int] | None:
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

    def first_factor(self, kernels: Kernels, warm: Array | None, width: int, ctx: Context) -> Array:
        """An orthonormal right factor: the warm one, or a random one that all ranks share."""
        size = self.rank * width

        def random() -> Array:
            bits = random_bits(kernels.arange(size), self._key(ctx)) >> 8
            return (kernels.cast(bits, "float32") - (2**23 - 0.5)).reshape(self.rank, width)

        is_warm = warm is not None and len(warm) == size
        right = warm.reshape(self.rank, width) * 1 if warm is not None and is_warm else random()
        kernels.orthonormalize(right)
        # Power iteration never finds a direction in which the factor is exactly zero. That is a
        # row after gradients of lower rank, and a column after gradients that were zero there.
        if is_warm and not kernels.surely((right != 0).all()):
            right = kernels.xp.where(right != 0, right, random() * (_PROBE / 2**23))
            kernels.orthonormalize(right)
        return right

    def project(
        self, kernels: Kernels, factor: Array, matrix: Array, first: bool, payload: Array
    ) -> None:
        """Write this rank's part of the left factor if `first`, else of the right one."""
        product = kernels.matmul(factor, matrix, transpose=first)
        kernels.narrow(self.wire_dtype, product.reshape(-1), payload)

    def mean_factor(self, kernels: Kernels, rows: Array, start: int, length: int) -> Array:
        """The mean of the factors at column `start`."""
        factor = kernels.empty(self.rank * length)
        kernels.mean(self.wire_dtype, rows, start, factor)
        return factor.reshape(self.rank, length)

    def factor_bytes(self, length: int) -> int:
        return self.rank * length * WIDTHS[self.wire_dtype]


def expand(
    kernels: Kernels, left: Array, right: Array, values: Array, subtract: bool = False
) -> None:
    """Write the first values of left^T right to a flat array, or subtract them from it."""
    width = right.shape[1]
    left = left[:, : -(-len(values) // width)]
    joined = kernels.xp.concatenate([left.reshape(-1), right.reshape(-1)])
    factors = kernels.bitcast(joined, "uint8")
    tensors = Tensors([len(values)])
    tensors.bind("residual" if subtract else "mean", [0], [values])
    table = Table(tensors, make_pieces(size=len(values), length=len(factors), count=width))
    kernels.decode(LowRankFormat(len(left)), table, factors[None])
