"""Tables for the kernels' tests, and a way to run a kernel on two back ends."""

import ml_dtypes
import numpy as np
import pytest

from hvd_compress.kernels import (
    FLOATS,
    SCALES_PADDING,
    WIDTHS,
    BlockFormat,
    CastFormat,
    Kernels,
    SketchFormat,
    SparseFormat,
    Table,
    Tensors,
    make_pieces,
    marks_size,
)
from tests.support import assert_same_bits, normal

REFERENCE = Kernels()
BLOCK_FORMATS = [
    BlockFormat("sign", "unit", 1),
    BlockFormat("sign", "mean", 1),
    BlockFormat("sign", "unbiased", 1, rotate=True),
    *(BlockFormat("integer", "max", b, rotate=r) for b in (2, 4, 8) for r in (False, True)),
    BlockFormat("linear", "max", 2, 1),
    BlockFormat("linear", "l2", 4, 5, shrink=True),
    BlockFormat("linear", "max", 16, 32767),
    BlockFormat("natural", "max", 4, 7, shrink=True),
    BlockFormat("natural", "l2", 7, 63),
    *map(SketchFormat, (24, 144, 256, 328, 392)),
]
FORMATS = [
    *BLOCK_FORMATS,
    *map(CastFormat, WIDTHS),
    SparseFormat("top", "float32"),
    SparseFormat("top", "float16"),
    SparseFormat("random", "float32"),
    SparseFormat("random", "bfloat16", rescale=True),
]
each_format = pytest.mark.parametrize("form", FORMATS, ids=str)

SIZES = (1, 7, 9, 65, 511, 512, 513, 2049, 8705)
SPECIAL = np.float32([0, -0.0, 1e-45, -1e-39, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan])


def samples(sizes=SIZES):
    """Each size with uneven magnitudes, then zeros, ties, extremes and special values."""
    for size in sizes:
        yield normal(size, 0) * np.exp(2 * normal(size, 1))
    yield np.zeros(600, np.float32)
    yield np.round(normal(1500, 2))
    yield normal(1100, 3) * np.float32(1e-33)
    yield normal(1100, 4) * np.float32(1e30)
    special = normal((len(SPECIAL), 512), 5)
    special[:, 77] = SPECIAL
    yield special.ravel()


def unaligned(array):
    """A copy that starts one element past an allocation's start."""
    copy = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    copy[...] = array
    return copy


def laid_out(form, tensors, **columns):
    """A table whose payloads follow one another, each after a gap of 3 bytes."""
    pieces = make_pieces(**columns)
    kinds = pieces[["size", "count", "width"]].tolist()
    pieces["length"] = [form.payload_size(n, k) + marks_size(n, width) for n, k, width in kinds]
    pieces["start"] = np.cumsum(pieces["length"] + 3) - pieces["length"]
    return Table(tensors, pieces)


def single(form, x, residual=None, count=1):
    """A table of one piece, on copies of these arrays."""
    tensors = Tensors([x.size])
    tensors.step, tensors.feedback_rate, tensors.rows["residual_scale"] = 3, 0.25, 0.7
    tensors.bind("gradient", [0], [unaligned(x)])
    if residual is not None:
        tensors.bind("residual", [0], [unaligned(residual)])
    return laid_out(form, tensors, size=x.size, count=count, first_block=5, seed=2**63 + 99)


def as_matrix(tensors, index, rng):
    """Give a tensor scales and rows without a gradient, and say its width and scaled rows."""
    size, width = tensors.sizes[index], int(rng.choice([0, 1, 9, 16, 100, 512, 700, 4500]))
    if not width or (width == 1 and size > 300):  # That is slow in Triton's interpreter.
        return 0, 0
    rows = -(-size // width)
    height = rows if width % 512 or rng.random() < 0.3 else 0
    scales = np.exp(rng.standard_normal(width + height + SCALES_PADDING, np.float32))
    tensors.bind_scales([index], [unaligned(scales)], [unaligned(1 / scales)])
    untouched = (rng.random(rows) < rng.choice([0, 0.5, 0.5, 1])).repeat(width)[:size]
    untouched |= rng.random(size) < rng.choice([0, 0, 0.9])
    for column in ("gradient", "momentum"):
        if (array := tensors.arrays[column][index]) is not None:
            array[untouched] = 0
    if (residual := tensors.arrays["residual"][index]) is not None:
        residual *= np.float32(rng.choice([1, 100]))  # A large one is trimmed in every fourth step.
    return width, height


def drawn(form, seed):
    """A table of tensors that differ in size, dtype and state, some of them cut into pieces."""
    rng = np.random.default_rng(seed)
    sizes = [int(2 ** rng.uniform(0, 14)) for _ in range(rng.choice([1, 5, 14]))] + [70_001] * (
        seed == 0
    )
    tensors, rows = Tensors(sizes), []
    tensors.step, tensors.mu, tensors.feedback_rate = seed, 0.9, 0.25
    tensors.loss_scale, tensors.factor = 4.0, rng.choice([1.0, 3.0])
    tensors.squares = np.float64([0.5])
    for index, size in enumerate(sizes):

        def bind(column, dtype="float32", index=index, size=size):
            values = normal(size, seed, index, len(column)).astype(getattr(ml_dtypes, dtype, dtype))
            tensors.bind(column, [index], [unaligned(values)])

        bind("gradient", dtype := str(rng.choice(list(WIDTHS))))
        for chance, columns in (
            (0.7, ["residual"]),
            (0.4, ["momentum", "next_momentum"]),
            (0.5, ["decay"]),
        ):
            for column in columns if rng.random() < chance else ():
                bind(column)
        if rng.random() < 0.3:
            bind("mean", dtype)
        if rng.random() < 0.5:
            bind("weight", str(rng.choice(list(WIDTHS))))
        for column in ("residual_scale", "momentum_scale", "decay_rate"):
            tensors.rows[column][index] = rng.uniform(0.1, 2)
        cuts = sorted({0, size, 512 * int(rng.integers(size // 512 + 1))})
        rows += [(index, start, end - start) for start, end in zip(cuts, cuts[1:])]
    tensor, offset, size = np.array(rows).T
    count, seeds = rng.integers(size) // 7 + 1, rng.integers(2**64, size=len(rows), dtype=np.uint64)
    width, height = np.array(
        [as_matrix(tensors, i, rng) if form.rotate else (0, 0) for i in range(len(sizes))]
    ).T
    table = laid_out(
        form,
        tensors,
        width=width[tensor],
        height=height[tensor],
        origin=offset,
        tensor=tensor,
        offset=offset,
        size=size,
        count=count,
        first_block=offset // 512,
        seed=seeds,
    )
    table.bind_second_residuals([unaligned(normal(n, seed, row)) for row, n in enumerate(size)])
    return table


def with_silent(seed):
    """A drawn table with silent weights, of which some have no gradient."""
    table, rng = drawn(FLOATS, seed), np.random.default_rng(seed)
    tensors = table.tensors
    for index, size in enumerate(tensors.sizes):
        silent = (rng.random(size) < rng.choice([0, 0.3, 1])) & (np.arange(size) // 4096 != 1)
        for column in ("gradient", "momentum"):
            if (array := tensors.arrays[column][index]) is not None:
                array[silent & (rng.random(size) < 0.9 + seed % 2)] = 0
        bits = np.packbits(np.pad(silent, (0, -size % 32)), bitorder="little")
        # The tests compare arrays as floats, so no word may be a NaN.
        words = (bits.view(np.uint32) & ~np.uint32(1 << 30)).view(np.float32)
        tensors.bind("silent", [index], [unaligned(words)])
        tensors.bind("woken", [index], [unaligned(np.ones_like(words))])
    if seed % 3:
        return table
    return Table(tensors, table.pieces)  # It has no second residuals.


def lines(seed):
    """A table of the columns and the rows of matrices of every dtype."""
    shapes = [(1, 7), (70, 3), (5, 4200), (200, 65)][seed % 2 :: 2]
    tensors = Tensors([height * width for height, width in shapes])
    tensors.step = seed
    for index, size in enumerate(tensors.sizes):
        dtype = list(WIDTHS)[(seed + index) % 3]
        values = normal(size, seed).astype(getattr(ml_dtypes, dtype, dtype))
        tensors.bind("gradient", [index], [unaligned(values)])
    sides = [(i, *side) for i, (h, w) in enumerate(shapes) for side in ((w, h, 0), (h, w, w))]
    tensor, size, count, width = np.array(sides).T
    places = {"start": 4 * (size.cumsum() - size), "length": 4 * size, "seed": 2**63 + seed}
    return Table(tensors, make_pieces(tensor=tensor, size=size, count=count, width=width, **places))


def sample_squares(kernels, table):
    kernels.sample_squares(table, payload := kernels.zeros(table.payload_bytes, "uint8"))
    return payload


def agree(kernels, make_table, work):
    """Run `work(back_end, table)` on each back end's own table, and compare all that it leaves."""
    outcomes = []
    for back_end in (REFERENCE, kernels):
        table = make_table()
        result = work(back_end, table)
        arrays = [a for column in table.tensors.arrays.values() for a in column] + [
            *table.second_residuals,
            table.tensors.squares,
        ]
        outcomes.append(
            [np.asarray(result), *(a.astype(np.float32) for a in arrays if a is not None)]
        )
    for wanted, got in zip(*outcomes):
        assert_same_bits(got, wanted)
    return outcomes[1][0]


def encode(form):
    def work(kernels, table):
        payload = unaligned(np.zeros(table.payload_bytes, np.uint8))
        kernels.encode(form, table, payload)
        return payload

    return work


def decode(form, payloads):
    return lambda kernels, table: kernels.decode(form, table, unaligned(np.stack(payloads)))
