"""The messages for sparse gradients."""

import numpy as np
import pytest

from hvd_compress.codecs import Rows, codec_for_rows
from tests.support import CONFIGS, assert_same_bits, make, normal

ERRORS = {"fp16": 1e-3, "bf16": 5e-3, "onebit": 0.6, "sketch": 0.6, "quantize-4": 0.25}


def rows_for(name, shape):
    return Rows(codec_for_rows(make(name).codec), "table", shape)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("seed", range(4))
def test_each_ranks_rows_come_back_in_their_places_and_sizes(name, seed):
    rng = np.random.default_rng(seed)
    height, width = [(200, 33), (256, 64), (70_000, 16), (2**33, 8)][seed]
    rows, sent = rows_for(name, (height, width)), []
    for count in (150, 0, 1, 90):
        sizes = 10.0 ** rng.integers(-30, 30, (count, 1)) * (rng.random((count, 1)) > 0.1)
        numbers = height - 1 - rng.permutation(200)[:count]
        sent.append((np.float32(normal((count, width), seed, count) * sizes), numbers))
    messages = [rows.pack(*own, rank, 5) for rank, own in enumerate(sent)]
    received = list(rows.unpack(np.concatenate([message for message, _ in messages])))
    assert len(received) == 4 and messages[0][1] >= (name in ERRORS)
    for (got, places), (values, numbers), (message, coded) in zip(received, sent, messages):
        assert places.tolist() == numbers.tolist()
        assert len(message) <= 16 + values.nbytes + numbers.nbytes
        sizes = np.linalg.norm(np.float64(values), axis=1)
        assert not got[sizes == 0].any()
        if not coded:
            assert_same_bits(got, values)
        elif sizes.any():  # A quiet row has no more noise for its size than a loud one.
            errors = np.linalg.norm(np.float64(got) - values, axis=1)[sizes > 0] / sizes[sizes > 0]
            assert errors.mean() < ERRORS.get(name, 0.6) and errors.max() < 3


def test_onebits_rows_are_right_on_average_and_take_11_times_fewer_bytes():
    rows, values, numbers = rows_for("onebit", (1000, 32)), normal((480, 32)), np.arange(480)
    messages = [rows.pack(values, numbers, 0, step)[0] for step in range(200)]
    mean = np.mean([next(rows.unpack(message))[0] for message in messages], 0)
    assert np.linalg.norm(mean - values) < 0.04 * np.linalg.norm(values)
    assert 11 * len(messages[0]) < values.nbytes + numbers.nbytes


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_value_that_is_not_finite_stays_in_its_place(value):
    rows, values = rows_for("onebit", (100, 32)), normal((50, 32))
    values[3, 4] = value
    assert_same_bits(next(rows.unpack(rows.pack(values, np.arange(50), 0, 0)[0]))[0], values)
