"""Every Triton kernel gives the bits of the C library."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from hvd_compress.kernels import FLOATS, WIDTHS, CorruptPayload, LowRankFormat, SparseFormat
from tests.support import assert_same_bits, normal

from .on_device import NATIVE, TRITON, agree, aligned, decode, encode, on_host, recode, room_for
from .tables import (
    BLOCK_FORMATS,
    FORMATS,
    SPECIAL,
    drawn,
    each_format,
    lines,
    sample_squares,
    samples,
    single,
    with_silent,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ONE_BIT = BLOCK_FORMATS[2]


@each_format
def test_one_piece_of_any_values(form):
    for x in samples(sizes=(1, 513)):
        payloads, count = [], x.size // 9 + 1
        for residual in (None, x[::-1] * np.float32(0.3) if np.isfinite(x).all() else x):
            table = functools.partial(single, form, x, residual, count)
            payloads.append(agree(table, encode(form)))
        agree(table, decode(form, payloads + payloads[:1]))


@pytest.mark.slow
@each_format
def test_whole_buckets_with_momentum_decay_and_every_dtype(form):
    def unfed(kernels, table):
        table.tensors.unbind("residual")
        return encode(form)(kernels, table)

    for seed in range(1, 5) if form == ONE_BIT else [5 + FORMATS.index(form)]:
        table = functools.partial(drawn, form, seed)
        payloads = [agree(table, work) for work in (encode(form), unfed)]
        assert agree(table, decode(form, payloads))
        agree(table, recode(form, payloads))


@pytest.mark.slow
@each_format
def test_means_of_1_to_16_ranks(form):
    table = functools.partial(single, form, normal(700), normal(700, 1), 80)
    payloads = [
        encode(form)(NATIVE, aligned(single(form, normal(700, 2, rank), count=80)))
        for rank in range(16)
    ]
    for ranks in range(1, 17) if form == ONE_BIT else (3, 16):
        assert agree(table, decode(form, payloads[:ranks]))
        agree(table, recode(form, payloads[:ranks]))


def test_accumulating_and_decaying():
    for seed in range(1, 6):
        table = functools.partial(drawn, FLOATS, seed)
        assert agree(table, lambda kernels, table: bool(kernels.accumulate(table)))
        for undo in (False, True):
            agree(table, lambda kernels, table, u=undo: kernels.advance_decay(table, u) or 0)
    assert not TRITON.accumulate(aligned(single(FLOATS, SPECIAL), TRITON))


def test_silent_weights():
    for seed in range(1, 7):
        table = functools.partial(with_silent, seed)
        agree(table, lambda kernels, table: bool(kernels.find_woken(table)))
        agree(table, lambda kernels, table: kernels.zero_silent(table) or 0)


def test_sampled_squares():
    for seed in range(3):
        agree(functools.partial(lines, seed), sample_squares)


@pytest.mark.parametrize(
    ("dtype", "value", "factor", "finite"),
    [
        (np.float16, 65504, 1, True),
        (np.float16, 40000, 2, False),
        (np.float32, 3e38, 2, False),
        (ml_dtypes.bfloat16, 1e38, 3, True),
        (ml_dtypes.bfloat16, 2e38, 2, False),
    ],
)
def test_a_sum_that_the_gradient_cannot_hold_is_not_finite(dtype, value, factor, finite):
    def work(kernels, table):
        table.tensors.factor = factor
        return decode(FLOATS, [on_host(encode(FLOATS)(kernels, table))])(kernels, table)

    assert agree(lambda: single(FLOATS, np.full(9, value, dtype)), work) == finite


@pytest.mark.parametrize("form", [ONE_BIT, FLOATS, SparseFormat("top", "float32")], ids=str)
def test_checksums_are_the_same_from_encoding_and_alone(form):
    def checksums(kernels, change=False):
        table = aligned(drawn(form, 3), kernels)
        table.checksums = kernels.zeros(len(table), "int64")
        encode(form)(kernels, table)
        before, table.checksums = table.checksums, kernels.zeros(len(table), "int64")
        if change:
            table.tensors.arrays["gradient"][-1][-1] *= -1
        kernels.checksum(table)
        return (before == table.checksums).tolist()

    assert all(checksums(TRITON))
    assert checksums(TRITON, True) == checksums(NATIVE, True) != checksums(TRITON)


@pytest.mark.parametrize("form", [ONE_BIT, FLOATS, SparseFormat("random", "float32")], ids=str)
def test_a_veto_keeps_the_means_from_being_written(form):
    payloads = [encode(form)(NATIVE, aligned(drawn(form, 2)))]
    for veto in (True, False):
        table = aligned(drawn(form, 2), TRITON)
        before = [mean.clone() for mean in table.tensors.arrays["mean"]]
        table.tensors.veto = torch.tensor(veto, device=TRITON.device)
        decode(form, payloads)(TRITON, table)
        assert all(map(torch.equal, before, table.tensors.arrays["mean"])) == veto


@pytest.mark.parametrize("form", [ONE_BIT, BLOCK_FORMATS[5], FORMATS[-5]], ids=str)
def test_the_encoder_measures_its_own_error(form):
    x = normal(5000)
    table = aligned(single(form, x), TRITON)
    ((error, size),) = TRITON.encode_and_measure(form, table, payload := room_for(TRITON, table))
    TRITON.decode(form, table, payload[None])
    sent = on_host(table.tensors.arrays["mean"][0])
    np.testing.assert_allclose([float(error), float(size)], [(sent - x) @ (sent - x), x @ x], 1e-4)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_narrowing_and_means_with_every_half_value_and_tie(dtype):
    wide = np.arange(1 << 16).astype(np.uint16).view(getattr(ml_dtypes, dtype, np.float16))
    wide = wide.astype(np.float32)
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    for x in (*samples(), np.concatenate([wide, ties, np.nextafter(ties, 0), [np.float32(65520)]])):
        outcomes = []
        for kernels in (NATIVE, TRITON):
            rows = kernels.zeros(3 * (4 + x.size * WIDTHS[dtype]), "uint8").reshape(3, -1)
            for row, y in zip(rows, (x, x[::-1].copy(), 3 * x)):
                kernels.narrow(dtype, kernels.adopt(y), row[4:])
            means = [kernels.empty(x.size) for _ in range(2)]
            finite = [bool(kernels.mean(dtype, r, 4, m)) for r, m in zip((rows[:1], rows), means)]
            outcomes.append([*map(on_host, means), finite])
        for wanted, got in zip(*outcomes):
            assert_same_bits(got, wanted)


def test_low_rank():
    for rank, size, width in itertools.product((1, 5), (7, 9100), (7, 333)):
        form = LowRankFormat(rank)
        factors = normal(1 + form.payload_size(size, width) // 4)
        for residual, finite in ((None, True), (normal(size, 2), True), (None, False)):
            factors[1] = factors[1] if finite else np.inf
            table = functools.partial(single, form, np.zeros(size, np.float32), residual, width)
            assert agree(table, decode(form, [factors.view(np.uint8)])) == finite


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_orthonormalize_zeroes_empty_and_dependent_rows(scale):
    rows = normal((5, 4301), 0) * np.float32(scale)
    rows[1], rows[3] = 0, 2 * rows[0]
    TRITON.orthonormalize(got := TRITON.adopt(rows.copy()))
    NATIVE.orthonormalize(rows)
    np.testing.assert_allclose(on_host(got), rows, atol=1e-6)


def test_whatever_would_send_a_kernel_out_of_bounds_is_refused():
    table = aligned(single(ONE_BIT, normal(600)), TRITON)
    payload = TRITON.zeros(2 * table.payload_bytes + 2, "uint8")
    with pytest.raises(CorruptPayload, match="truncated"):
        TRITON.encode(ONE_BIT, table, payload[: table.payload_bytes - 1])
    with pytest.raises(ValueError, match="multiple of 4"):
        TRITON.encode(ONE_BIT, table, payload[1:])
    with pytest.raises(ValueError, match="4 bytes apart"):
        TRITON.decode(ONE_BIT, table, payload.view(2, -1))
    with pytest.raises(ValueError, match="do not take"):
        TRITON.encode(FLOATS, table, payload)
    with pytest.raises(ValueError, match="on meta"):
        TRITON.encode(ONE_BIT, table, payload.to("meta"))
    table.tensors.unbind("gradient")
    with pytest.raises(ValueError, match="has no gradient"):
        TRITON.encode(ONE_BIT, table, payload)


def test_any_bytes_decode_within_their_piece():
    form, rng = SparseFormat("top", "float32"), np.random.default_rng(0)
    for size in (9, 300, 70_001):
        table = aligned(single(form, normal(size), count=size // 9), TRITON)
        for fill in (0, 255, rng.integers(256, size=table.payload_bytes)):
            payload = np.zeros(table.payload_bytes, np.uint8)
            payload[:] = fill
            payload[4 : 4 + size // 9 * 4] = np.ones(size // 9, np.float32).view(np.uint8)
            assert decode(form, [payload])(TRITON, table)
            assert set(on_host(table.tensors.arrays["mean"][0])) == {0, 1}
