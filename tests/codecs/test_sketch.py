"""The sketch's own maths: its bytes, its noise, and its two stages."""

import math

import numpy as np
import pytest
import scipy.linalg

import hvd_compress as hc
from hvd_compress import Context, Sketch
from hvd_compress.kernels import Kernels
from hvd_compress.kernels.reference.sketch import SketchCoder
from tests.support import assert_same_bits, normal, relative_error


def round_trip(codec, x, **place):
    ctx = Context("w", **place)
    return codec.decode(codec.encode(x, ctx=ctx), x.size, ctx=ctx)


def test_every_ratio_is_met_with_no_byte_to_spare():
    for ratio in (*range(40, 401, 3), 99.5, 400):
        size = Sketch(ratio).codec.payload_size(512)
        assert 2048 / (size + 1) < ratio <= 2048 / size


@pytest.mark.parametrize(("ratio", "kept"), [(40, 392), (60, 256), (100, 144), (400, 24)])
def test_a_block_is_the_signs_of_its_first_rotated_values(ratio, kept):
    codec, x = Sketch(ratio).codec, normal(512)
    signs = SketchCoder(Kernels(), codec.traits.format).signs(codec._key(Context("w")), 0, 1)[0]
    rows = scipy.linalg.hadamard(512)[:kept] * signs
    y = rows @ x.astype(float)
    wanted = np.sign(y) @ rows * (y @ y) / abs(y).sum() / kept
    assert relative_error(round_trip(codec, x), wanted) < 2**-8  # The scale has 8 bits.


@pytest.mark.parametrize("ratio", [40, 100, 400])
def test_it_is_nearly_unbiased_with_the_noise_that_the_stats_assume(ratio):
    codec, x = Sketch(ratio).codec, normal(2048, 0) * np.exp(normal(2048, 1))
    sent = np.array([round_trip(codec, x, step=step) for step in range(1000)], float)
    inflation = codec.traits.noise_inflation[0]
    assert (sent**2).sum(1).mean() / (x @ x) == pytest.approx(inflation, rel=0.06)
    # One rotation leaves a block with a few large values short of Gaussian, and so a small bias.
    assert relative_error(sent.mean(0), x) < 1.1 * math.sqrt((inflation - 1) / len(sent) + 0.06**2)


def test_the_second_stage_passes_one_ranks_sketch_on_unchanged():
    codec = Sketch().codec
    first = round_trip(codec, normal(2048), step=5)
    assert_same_bits(round_trip(codec, first, step=5, stage=1), first)


@pytest.mark.parametrize("typed", [100, 100.0, np.int64(100), "100", " 1e2 "])
def test_a_ratio_however_it_is_typed_is_the_same_setting(typed):
    made = hc.from_config({"Compressor": "Sketch", "ratio": typed})
    assert repr(made) == "Sketch(ratio=100)" and made.get_config() == Sketch().get_config()


@pytest.mark.parametrize("ratio", [0.01, 30, 401, -100, math.nan, math.inf])
def test_a_ratio_out_of_range_is_explained(ratio):
    with pytest.raises(ValueError, match="how many times fewer bytes are sent, from 40 to 400"):
        Sketch(ratio)
