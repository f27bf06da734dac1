"""Each codec computes what its name says."""

import numpy as np
import pytest

from hvd_compress import (
    FP16,
    Codec,
    Compressor,
    Context,
    Dithering,
    OneBit,
    PowerSGD,
    Quantize,
    RandomK,
    TopK,
)
from tests.support import assert_same_bits, normal, relative_error


def through(compression, x, **ctx):
    codec, ctx = compression.codec, Context(**ctx)
    return codec.decode(codec.encode(x, ctx=ctx), x.size, ctx=ctx)


@pytest.mark.parametrize(
    ("compression", "bits"),
    [
        (FP16(), 16),
        (OneBit(), 1.0625),
        (Quantize(2), 2.0625),
        (Quantize(8), 8.0625),
        (Dithering(1), 2.0625),
        (Dithering(7), 4.0625),
        (Dithering(8, "natural"), 5.0625),
        (TopK(0.01), 0.414),
        (TopK(0.01, wire_dtype="float16"), 0.254),
        (RandomK(0.01), 0.32),
        (PowerSGD(4), 0.25),
    ],
    ids=repr,
)
def test_bits_a_value(compression, bits):
    assert 8 * compression.codec.payload_size(2**20) / 2**20 == pytest.approx(bits, abs=1e-3)


@pytest.mark.parametrize("size", [1, 7, 9, 65, 513])
def test_plain_signs_carry_the_mean_magnitude_and_padding_changes_no_scale(size):
    x = normal(size)
    blocks = np.split(x, [512])[: 1 + (size > 512)]
    wanted = np.concatenate([np.sign(block) * abs(block).mean() for block in blocks])
    np.testing.assert_allclose(through(OneBit(rotate=False), x), wanted, rtol=1e-6)
    assert_same_bits(through(OneBit(scaling=False), x), np.sign(x))


@pytest.mark.parametrize(
    "compression",
    [
        OneBit(ef=False),
        RandomK(0.25, ef=False),
        *(Dithering(3, p, n) for p in ("linear", "natural") for n in ("max", "l2")),
    ],
    ids=repr,
)
def test_unbiased(compression):
    x = normal(512, 0) * np.exp(normal(512, 1) / 2) + 0.5
    draws = np.array([through(compression, x, step=step) for step in range(2000)])
    noise = np.sqrt(draws.var(0).sum() / len(draws)) / np.linalg.norm(x)
    assert 0 < relative_error(draws.mean(0), x) < 1.2 * noise < 0.1


def test_dithering_draws_differ_by_rank_and_lie_on_their_levels():
    x = normal(512)
    linear, other = (through(Dithering(4), x, rank=rank) / abs(x).max() for rank in (0, 1))
    assert (linear != other).mean() > 0.2
    assert set(np.round(abs(linear).astype(float), 5)) == {0, 0.25, 0.5, 0.75, 1}
    natural = through(Dithering(4, "natural"), x) / abs(x).max()
    assert set(abs(natural)) == {0, 0.125, 0.25, 0.5, 1}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantize_is_within_half_a_step_and_keeps_zeros(bits):
    x = normal(512) * (np.arange(512) % 5 > 0).astype(np.float32)
    got, step = through(Quantize(bits), x), abs(x).max() / (2 ** (bits - 1) - 1)
    assert abs(got - x).max() <= 0.5001 * step and not got[::5].any()


def test_rotation_helps_with_outliers():
    x = normal(4096)
    x[::300] *= 30
    plain, rotated = (relative_error(through(Quantize(4, r), x), x) for r in (False, True))
    assert rotated < 0.12 < plain / 2


@pytest.mark.parametrize(("k", "count"), [(0.01, 700), (1, 1), (66_000, 66_000), (10**6, 70_001)])
def test_top_k_keeps_exactly_the_largest(k, count):
    x = normal(70_001)
    wanted = np.where(abs(x) >= np.sort(abs(x))[-count], x, 0).astype(np.float32)
    assert_same_bits(through(TopK(k), x), wanted)


def test_random_k_positions_follow_seed_name_and_step_but_not_rank():
    x = normal(5000)

    def positions(seed=0, **ctx):
        return tuple(np.flatnonzero(through(RandomK(50, seed=seed), x, **ctx)))

    assert len(positions()) == 50 and positions(rank=3) == positions()
    assert len({positions(), positions(seed=1), positions(key="b"), positions(step=1)}) == 4


def test_random_k_feedback_is_sparse_and_unscaled():
    x, residual, codec = normal(5000), np.zeros(5000, np.float32), RandomK(50).codec
    got = codec.decode(codec.encode(x, residual), x.size)
    assert_same_bits(np.where(got != 0, got, residual), x)
    assert not residual[got != 0].any()


@pytest.mark.parametrize("true_rank", [0, 1, 4])
def test_power_sgd_recovers_a_matrix_of_low_rank(true_rank):
    x = (normal((60, true_rank), 0) @ normal((true_rank, 90), 1)).ravel()
    np.testing.assert_allclose(through(PowerSGD(4), x, shape=(60, 90)), x, atol=1e-3)


class Sloppy(Codec):
    name = "sloppy"

    def packed_size(self, size, ctx):
        return size

    def pack(self, x, ctx):
        return x


def test_a_users_codec_that_breaks_its_own_size_is_named():
    with pytest.raises(ValueError, match=r"Sloppy\.pack gave 40 bytes .* packed_size says 10"):
        Compressor(Sloppy()).codec.encode(normal(10))
