"""Every C kernel gives the bytes of its NumPy reference, on ragged and unaligned buffers."""

import itertools

import numpy as np
import pytest

from hvd_compress.kernels import WIDTHS, BlockFormat, CorruptPayload, Kernels
from hvd_compress.kernels.formats import position_layout
from tests.support import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REFERENCE = Kernels()
SIZES = (1, 7, 9, 65, 511, 512, 513, 2049, 70_001)
FORMATS = [
    BlockFormat("sign", "unit", 1),
    BlockFormat("sign", "mean", 1),
    BlockFormat("sign", "unbiased", 1, rotate=True),
    *(BlockFormat("integer", "max", b, rotate=r) for b in (2, 4, 8) for r in (False, True)),
    BlockFormat("linear", "max", 2, 1),
    BlockFormat("linear", "l2", 4, 5, shrink=True),
    BlockFormat("linear", "max", 16, 32767),
    BlockFormat("natural", "max", 4, 7, shrink=True),
    BlockFormat("natural", "l2", 7, 63),
]
SPECIAL = np.float32([0, -0.0, 1e-45, -1e-39, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan])


def unaligned(array):
    """A copy that starts one element past an allocation's start."""
    if array is None:
        return None
    copy = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    copy[...] = array
    return copy


def samples():
    """Each size with uneven magnitudes, then zeros, ties, extremes and special values."""
    for size in SIZES:
        yield normal(size, 0) * np.exp(2 * normal(size, 1))
    yield np.zeros(600, np.float32)
    yield np.round(normal(1500, 2))
    yield normal(1100, 3) * np.float32(1e-33)
    yield normal(1100, 4) * np.float32(1e30)
    special = normal((len(SPECIAL), 512), 5)
    special[:, 77] = SPECIAL
    yield special.ravel()


def agree(kernels, name, *arguments):
    """Run one kernel both ways on copies, compare all that it leaves, and give the arguments."""
    outcomes = []
    for backend in (REFERENCE, kernels):
        copies = [unaligned(a) if isinstance(a, np.ndarray) else a for a in arguments]
        outcomes.append([*copies, getattr(backend, name)(*copies)])
    for wanted, got in zip(*outcomes):
        if isinstance(wanted, np.ndarray):
            assert_same_bits(got, wanted)
        else:
            assert got == wanted
    return outcomes[1]


def as_rows(payloads):
    """Each payload from column 3 of a row."""
    return np.pad(np.stack(payloads), ((0, 0), (3, 0)))


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: "-".join(map(str, form)))
def test_blocks(kernels, form):
    key = 0xFEDCBA9876543210
    for x in samples():
        empty, payloads = np.zeros(form.payload_size(x.size), np.uint8), []
        for residual in (None, x[::-1] * np.float32(0.3) if np.isfinite(x).all() else x):
            left = agree(kernels, "encode_blocks", form, key, 5, x, residual, 0.7, 0.25, empty)
            payloads.append(left[7])
        for rows in (payloads[:1], payloads + payloads[:1]):
            agree(kernels, "decode_blocks", form, key, 5, as_rows(rows), 3, np.zeros_like(x))


@pytest.mark.parametrize("dtype", WIDTHS)
def test_narrowing_and_means(kernels, dtype):
    for x in samples():
        empty = np.zeros(x.size * WIDTHS[dtype], np.uint8)
        payloads = [agree(kernels, "narrow", dtype, y, empty)[2] for y in (x, x[::-1], 3 * x)]
        for count in (1, 2, 3):
            agree(kernels, "mean", dtype, as_rows(payloads[:count]), 3, np.zeros_like(x))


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


def test_accumulate_and_nesterov(kernels):
    for x in samples():
        other = normal(x.size, 9)
        agree(kernels, "accumulate", x, None, 1.0)
        agree(kernels, "accumulate", x, other, 0.3)
        for add in (0, 0.5):
            agree(kernels, "nesterov", x, 0.1, other, 0.45, 0.9, add, other * 0, other * 2)


def test_top_positions(kernels):
    rising = np.arange(70_000, dtype=np.float32)
    for x in (*samples(), rising, rising[::-1], rising % 64 == 0):
        x = x.astype(np.float32)
        for k in {1, x.size // 100 + 1, x.size // 2 + 1, x.size}:
            agree(kernels, "top_positions", x, None, 1.0, k)
            agree(kernels, "top_positions", x, normal(x.size, 8), 0.5, k)


@pytest.mark.parametrize("size", [1, 9, 256, 257, 70_001, 2**24 + 1, 2**33 + 5])
def test_positions(kernels, size):
    for k in {min(size, k) for k in (5, 100, 5000)}:
        drawn = agree(kernels, "random_positions", 2**63 + k, size // 3, size, k)[-1]
        assert len(set(drawn)) == k and drawn.min() >= 0 and drawn.max() < size
        for positions in (np.sort(drawn), np.arange(k), size - k + np.arange(k)):
            empty = np.zeros(position_layout(size, k)[0], np.uint8)
            packed = agree(kernels, "pack_positions", positions, size, empty)[2]
            assert_same_bits(agree(kernels, "unpack_positions", packed, size, k)[-1], positions)


def test_low_rank(kernels):
    for rank, height, width in itertools.product((1, 4, 9), (1, 300), (7, 333)):
        left, right = normal((rank, height), 0), normal((rank, width), 1)
        out = np.zeros(height * width, np.float32)
        agree(kernels, "expand", left, right, None, out)
        agree(kernels, "expand", left, right, normal(out.size, 2), out)
        right[0, -1] = np.inf
        assert not agree(kernels, "expand", left, right, None, out)[-1]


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
    for form in FORMATS * 25:
        x = normal(rng.integers(1, 1600), 0)
        payload = np.empty(form.payload_size(x.size), np.uint8)
        REFERENCE.encode_blocks(form, 1, 0, x, None, 1, 1, payload)
        spoiled = [rng.integers(4), *rng.integers(payload.size, size=rng.integers(40))]
        payload[spoiled] = rng.integers(256, size=len(spoiled))
        wanted = outcome(REFERENCE.decode_blocks, form, 1, 0, payload[None], 0, x.copy())
        got = outcome(kernels.decode_blocks, form, 1, 0, payload[None], 0, x)
        assert got == wanted
        refused += got is None
        with pytest.raises(CorruptPayload, match="truncated"):
            kernels.decode_blocks(form, 1, 0, payload[None, : rng.integers(payload.size)], 0, x)
    assert refused > 20


def test_fuzzed_positions_are_refused_or_in_range(kernels):
    rng, refused = np.random.default_rng(1), 0
    for _ in range(1000):
        size = int(2 ** rng.uniform(0, 30))
        k = int(rng.integers(1, min(size, 200) + 1))
        payload = np.empty(position_layout(size, k)[0], np.uint8)
        REFERENCE.pack_positions(np.sort(rng.choice(size, k, replace=False)), size, payload)
        spoiled = rng.integers(payload.size, size=rng.choice([1, 2, payload.size]))
        payload[spoiled] = rng.integers(256, size=len(spoiled))
        wanted = outcome(REFERENCE.unpack_positions, payload, size, k)
        got = outcome(kernels.unpack_positions, payload, size, k)
        np.testing.assert_array_equal(got, wanted)
        refused += got is None
    assert 100 < refused < 1000
