"""Every C kernel gives the bytes of its NumPy reference, on ragged and unaligned buffers."""

import functools
import itertools

import numpy as np
import pytest

from hvd_compress.kernels import FLOATS, WIDTHS, CorruptPayload, LowRankFormat, SparseFormat
from hvd_compress.kernels.reference.floats import SparseCoder
from tests.support import assert_same_bits, normal

from .tables import (
    BLOCK_FORMATS,
    REFERENCE,
    SPECIAL,
    agree,
    decode,
    drawn,
    each_format,
    encode,
    lines,
    sample_squares,
    samples,
    single,
    unaligned,
    with_silent,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@each_format
def test_one_piece_of_any_values(kernels, form):
    for x in samples():
        payloads, count = [], x.size // 9 + 1
        for residual in (None, x[::-1] * np.float32(0.3) if np.isfinite(x).all() else x):
            table = functools.partial(single, form, x, residual, count)
            payloads.append(agree(kernels, table, encode(form)))
        for rows in (payloads[:1], payloads + payloads[:1]):
            agree(kernels, table, decode(form, rows))


@each_format
def test_whole_buckets_with_momentum_decay_and_every_dtype(kernels, form):
    def recode(back_end, table):
        reply = np.zeros(table.payload_bytes, np.uint8)
        back_end.recode(form, table, np.stack(payloads), reply)
        return reply

    def unfed(back_end, table):
        table.tensors.unbind("residual")
        return encode(form)(back_end, table)

    for seed in range(4):
        table = functools.partial(drawn, form, seed)
        payloads = [agree(kernels, table, work) for work in (encode(form), unfed)]
        assert agree(kernels, table, decode(form, payloads))
        agree(kernels, table, recode)


def test_accumulating_and_decaying(kernels):
    for seed in range(6):
        table = functools.partial(drawn, FLOATS, seed)
        assert agree(kernels, table, lambda back_end, table: back_end.accumulate(table))
        agree(kernels, table, lambda back_end, table: back_end.advance_decay(table) or 0)
        moved = table()
        for undo in (False, True):
            kernels.advance_decay(moved, undo)
        for got, wanted in zip(moved.tensors.arrays["decay"], table().tensors.arrays["decay"]):
            assert wanted is None or np.allclose(got, wanted, atol=1e-5)
    assert not kernels.accumulate(single(FLOATS, SPECIAL))


def test_silent_weights(kernels):
    found = []
    for seed in range(10):
        table = functools.partial(with_silent, seed)
        found.append(agree(kernels, table, lambda back_end, table: back_end.find_woken(table)))
        agree(kernels, table, lambda back_end, table: back_end.zero_silent(table) or 0)
    assert any(found[::2]) and not any(found[1::2])


def test_sampled_squares(kernels):
    for seed in range(6):
        sums = agree(kernels, functools.partial(lines, seed), sample_squares).view(np.float32)
    # The last table's first matrix has 70 rows of 3, and rows so short are summed whole.
    matrix = lines(seed).tensors.arrays["mean"][0].astype(np.float32).reshape(70, 3)
    np.testing.assert_allclose(sums[3:73], (matrix**2).sum(1), rtol=1e-6)
    np.testing.assert_allclose(sums[:3], (matrix**2).sum(0) * 64 / 70, rtol=0.25)


@pytest.mark.parametrize(("value", "factor", "finite"), [(65504, 1, True), (40000, 2, False)])
def test_a_sum_that_float16_cannot_hold_is_not_finite(kernels, value, factor, finite):
    for back_end in (REFERENCE, kernels):
        table = single(FLOATS, np.full(9, value, np.float16))
        table.tensors.factor = factor
        assert decode(FLOATS, [encode(FLOATS)(back_end, table)])(back_end, table) == finite


def checksums(kernels, table, work=None):
    table.checksums = np.zeros(len(table), np.int64)
    work(kernels, table) if work else kernels.checksum(table)
    return table.checksums.tolist()


@each_format
def test_encoding_takes_the_checksums_of_the_gradients(kernels, form):
    for back_end in (REFERENCE, kernels):
        assert checksums(back_end, drawn(form, 1), encode(form)) == checksums(
            back_end, drawn(form, 1)
        )


@pytest.mark.parametrize("size", [9, 4096, 2**16])
def test_checksums_see_scaling_negation_swaps_and_one_bit(kernels, size):
    x, last = normal(size), np.arange(size) == size - 1
    changed = [x * np.float32(2.0**power) for power in (0, -16, -10, -1, 8)]
    changed += [-x, abs(x), -abs(x), x[::-1], np.roll(x, size // 2), 0 * x]
    changed += [np.where(last, np.nextafter(x, 9), x), np.where(last | np.roll(last, 32), -x, x)]
    for back_end in (REFERENCE, kernels):
        assert len({checksums(back_end, single(FLOATS, y))[0] for y in changed}) == len(changed)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_narrowing_and_means(kernels, dtype):
    for x in (*samples(), normal(70_001)):
        outcomes = []
        for back_end in (REFERENCE, kernels):
            rows = np.zeros((3, 3 + x.size * WIDTHS[dtype]), np.uint8)
            for row, y in zip(rows, (x, x[::-1], 3 * x)):
                back_end.narrow(dtype, unaligned(y), row[3:])
            means = [unaligned(x) for _ in rows]
            finite = [back_end.mean(dtype, rows[: n + 1], 3, out) for n, out in enumerate(means)]
            outcomes.append((rows, np.stack(means), np.array(finite)))
        for wanted, got in zip(*outcomes):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_and_every_tie_rounds_as_in_torch(kernels, dtype):
    import torch

    codes = np.arange(1 << 16).astype(np.uint16)
    exact = torch.from_numpy(codes.view(np.int16)).view(getattr(torch, dtype)).float().numpy()
    wide = np.empty_like(exact)
    assert not kernels.mean(dtype, codes.view(np.uint8)[None], 0, wide)
    assert_same_bits(wide, exact)

    ties = np.append((exact[:-1].astype(np.float64) + exact[1:]) / 2, 65520).astype(np.float32)
    low_nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), low_nans])
    payload, got = np.empty(2 * x.size, np.uint8), np.empty_like(x)
    kernels.narrow(dtype, x, payload)
    kernels.mean(dtype, payload[None], 0, got)
    assert_same_bits(got, torch.from_numpy(x).to(getattr(torch, dtype)).float().numpy())


def test_the_largest_values_are_found_however_they_lie(kernels):
    form, rising = SparseFormat("top", "float32"), np.arange(70_000, dtype=np.float32)
    for x in (*samples(), normal(70_001), rising, rising[::-1], np.float32(rising % 64 == 0)):
        for k, residual in itertools.product(
            {1, x.size // 100 + 1, x.size // 2 + 1, x.size}, (None, normal(x.size, 8))
        ):
            table = functools.partial(single, form, x, residual, k)
            agree(kernels, table, decode(form, [agree(kernels, table, encode(form))]))


@pytest.mark.parametrize("size", [1, 9, 256, 257, 70_001, 2**24 + 1, 2**33 + 5])
def test_positions_are_distinct_and_survive_their_code(size):
    coder = SparseCoder(REFERENCE, form := SparseFormat("top", "float32"))
    for k in {min(size, k) for k in (5, 100, 5000)}:
        chosen = coder.random_positions(2**63 + k, size // 3, size, k)
        assert len(set(chosen)) == k and chosen.min() >= 0 and chosen.max() < size
        for positions in (np.sort(chosen), np.arange(k), size - k + np.arange(k)):
            packed = np.zeros(form.payload_size(size, k) - 4 * k, np.uint8)
            coder.pack_positions(positions, size, packed)
            assert_same_bits(coder.unpack_positions(packed, size, k), positions)


def test_low_rank(kernels):
    for rank, size, width in itertools.product((1, 4, 9), (7, 4100, 99_900), (7, 333)):
        form = LowRankFormat(rank)
        factors = normal(form.payload_size(size, width) // 4)
        for residual, finite in ((None, True), (normal(size, 2), True), (None, False)):
            factors[0] = factors[0] if finite else np.inf
            table = functools.partial(single, form, np.zeros(size, np.float32), residual, width)
            assert (
                agree(kernels, table, decode(form, [np.pad(factors.view(np.uint8), (3, 0))]))
                == finite
            )


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_orthonormalize_zeroes_empty_and_dependent_rows(kernels, scale):
    rows = normal((5, 301), 0) * np.float32(scale)
    rows[1], rows[3] = 0, 2 * rows[0]
    wanted = rows.copy()
    REFERENCE.orthonormalize(wanted)
    kernels.orthonormalize(rows)
    np.testing.assert_allclose(rows, wanted, atol=1e-6)
    np.testing.assert_allclose(rows @ rows.T, np.diag([1, 0, 1, 0, 1]), atol=1e-6)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except CorruptPayload:
        return None


def test_fuzzed_blocks_are_refused_or_decoded_as_in_the_reference(kernels):
    rng, refused = np.random.default_rng(0), 0
    for form in BLOCK_FORMATS * 25:
        x = normal(rng.integers(1, 1600), 0)
        payload = encode(form)(REFERENCE, single(form, x))
        spoiled = [3 + rng.integers(4), *rng.integers(payload.size, size=rng.integers(40))]
        payload[spoiled] = rng.integers(256, size=len(spoiled))
        wanted, got = (
            outcome(decode(form, [payload]), k, single(form, x)) for k in (REFERENCE, kernels)
        )
        assert got == wanted
        refused += got is None
        with pytest.raises(CorruptPayload, match="truncated"):
            decode(form, [payload[: rng.integers(1, payload.size)]])(kernels, single(form, x))
    assert refused > 20


def test_fuzzed_positions_are_refused_or_in_range(kernels):
    form, rng, refused = SparseFormat("top", "float32"), np.random.default_rng(1), 0
    for _ in range(400):
        x = normal(int(2 ** rng.uniform(0, 17)))
        k = int(rng.integers(1, min(x.size, 200) + 1))
        payload = encode(form)(REFERENCE, single(form, x, count=k))
        spoiled = rng.integers(3 + 4 * k, payload.size, size=rng.choice([1, 2, k]))
        payload[spoiled] = rng.integers(256, size=len(spoiled))
        table = functools.partial(single, form, x, count=k)
        if outcome(decode(form, [payload]), REFERENCE, table()) is None:
            refused += 1
            assert outcome(decode(form, [payload]), kernels, table()) is None
        else:
            agree(kernels, table, decode(form, [payload]))
    assert 40 < refused < 400
