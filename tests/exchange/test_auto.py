"""What `Auto` decides from given times."""

import pytest

from hvd_compress.codecs import AutoCodec
from hvd_compress.policies.auto import Tuner
from hvd_compress.transport.group import Solo
from tests.support import normal, relative_error

BITS = {"dense": 32, "16-bit": 16, "8-bit": 8, "4-bit": 4, "1-bit": 1, "sketch": 0.3}


def settle(dense_seconds, max_error=1.0, coding=0.0):
    """A step of one second, and a link that takes this long over the dense gradients."""
    tuner = Tuner(AutoCodec(max_error), {})
    for _ in range(60):
        exchange = dense_seconds * BITS[tuner.label] / 32 + coding
        tuner.observe(1 + exchange, exchange, Solo())
    assert tuner.note().startswith(f"Auto chose {tuner.label}")
    return tuner.label


@pytest.mark.parametrize(
    ("seconds", "wanted"), [(0.05, "dense"), (0.15, "16-bit"), (0.6, "4-bit"), (50, "1-bit")]
)
def test_it_takes_the_mildest_that_hides_the_exchange(seconds, wanted):
    assert settle(seconds) == wanted


def test_it_stays_within_the_error_allowed():
    assert [settle(50, error) for error in (0, 0.005, 0.2)] == ["dense", "16-bit", "4-bit"]
    assert [settle(50, error) for error in (2, 2.2)] == ["1-bit", "sketch"]


def test_where_nothing_hides_the_exchange_and_bytes_are_free_it_stays_dense():
    assert settle(0.01, coding=0.5) == "dense"


@pytest.mark.parametrize("max_error", [0.004, 0.01, 0.12, 0.8, 2.2])
def test_the_stated_errors_hold_for_uneven_gradients(max_error):
    x = normal(100_000) ** 3
    codec = list(AutoCodec(max_error).candidates().values())[-1]
    assert max_error / 3 < relative_error(codec.decode(codec.encode(x), x.size), x) <= max_error
