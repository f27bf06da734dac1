"""What holds for every codec in the registry, and for the example of a user's own."""

import json

import numpy as np
import pytest

import hvd_compress
from examples.custom_codec import Ternary
from hvd_compress import Context
from hvd_compress.config.registry import REGISTRY
from hvd_compress.kernels import instruction_sets
from tests import support
from tests.support import FIXTURES, assert_same_bits, normal

CONFIGS = {**support.CONFIGS, "ternary": {"compressor": Ternary.name}}
SIZES = [0, 1, 7, 9, 65, 512, 70_001]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=CONFIGS)
def config(request):
    return CONFIGS[request.param]


@pytest.fixture
def codec(config):
    return hvd_compress.from_config(config).codec


def round_trip(codec, x, **how):
    return codec.decode(codec.encode(x, **how), x.size)


def test_the_table_covers_the_registry():
    assert {config["compressor"] for config in CONFIGS.values()} >= set(REGISTRY)


@pytest.mark.parametrize("size", SIZES)
def test_input_is_unchanged_and_equals_output_plus_residual(codec, size):
    x, residual = normal(size, 0), normal(size, 1)
    x.flags.writeable = False
    offered, ctx = x + residual, Context("w", step=3)
    payload = codec.encode(x, residual, ctx)
    assert_same_bits(x, normal(size, 0))
    assert (payload.dtype, payload.shape) == (np.uint8, (codec.payload_size(size, ctx),))
    out = np.empty(size, np.float32)
    assert codec.decode(payload, size, out, ctx) is out
    np.testing.assert_allclose(out + residual, offered, atol=1e-5)


def test_the_output_points_the_way_of_the_input(codec):
    x = np.outer(normal(100, 0), normal(100, 1)).ravel()
    got = round_trip(codec, x)
    assert got @ x > 0.15 * np.linalg.norm(got) * np.linalg.norm(x)


def test_zero_stays_zero(codec, config):
    got = round_trip(codec, np.zeros(1001, np.float32))
    np.testing.assert_array_equal(got, 0 if config.get("scaling", True) else 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_and_strides_give_the_payload_of_their_float32_values(codec, dtype):
    import ml_dtypes

    x = normal(4002).astype(getattr(ml_dtypes, dtype, dtype))[::2]
    assert_same_bits(codec.encode(x), codec.encode(x.astype(np.float32)))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_is_never_hidden(codec, bad):
    for place in (0, 777, 2000):
        for residual in (None, normal(2001, 1)):
            x = normal(2001)
            x[place] = bad
            assert not np.isfinite(round_trip(codec, x, residual=residual)).all()


def test_bytes_are_equal_for_every_thread_count_and_instruction_set(config, monkeypatch):
    results = set()
    for isa in instruction_sets():
        monkeypatch.setenv("HVD_COMPRESS_ISA", isa)
        for threads in (1, 2, 5):
            codec = hvd_compress.from_config({**config, "threads": threads}).codec
            residual = normal(200_003, 1)
            payload = codec.encode(normal(200_003), residual)
            decoded = codec.decode(payload, residual.size)
            results.add((payload.tobytes(), residual.tobytes(), decoded.tobytes()))
    assert len(results) == 1


def test_a_payload_of_the_wrong_length_is_refused(codec):
    payload = codec.encode(normal(3000))
    for wrong in (payload[:-1], payload[:0], np.tile(payload, 2), payload.astype(np.int16)):
        with pytest.raises(ValueError, match="3000 values take"):
            codec.decode(wrong, 3000)


@pytest.mark.parametrize(
    "arguments",
    [
        (np.ones((2, 2), np.float32),),
        (np.ones(4, np.int32),),
        (np.ones(4, np.float32), np.zeros(5, np.float32)),
        (np.ones(4, np.float32), np.zeros(4)),
        2 * (np.ones(4, np.float32),),
    ],
)
def test_wrong_arrays_are_refused(codec, arguments):
    with pytest.raises(ValueError, match="must"):
        codec.encode(*arguments)


def test_config_round_trips_through_json(config):
    first = hvd_compress.from_config(config)
    second = hvd_compress.from_config(json.loads(json.dumps(first.get_config())))
    assert (type(second), second.get_config()) == (type(first), first.get_config())
    assert_same_bits(second.codec.encode(normal(999)), first.codec.encode(normal(999)))


@pytest.mark.parametrize("name", support.CONFIGS)
def test_stored_configs_give_the_stored_payloads(name):
    folder = FIXTURES if name in support.FIRST_CONFIGS else FIXTURES / "sketch-1"
    config = json.loads((folder / "configs-1.json").read_text())[name]
    compression, stored = hvd_compress.from_config(config), np.load(folder / "payloads-1.npz")
    config.pop("drop_spikes", None)
    assert compression.get_config().items() >= config.items()
    x, ctx = stored["input"], Context("layer.weight", 512, None, 3, 1)
    decoded = compression.codec.decode(stored[f"{name}.payload"], x.size, ctx=ctx)
    assert_same_bits(decoded, stored[f"{name}.decoded"])
    payload = compression.codec.encode(x, ctx=ctx)
    if name.startswith("powersgd"):  # BLAS libraries round differently.
        again = compression.codec.decode(payload, x.size, ctx=ctx)
        assert support.relative_error(again, decoded) < 0.01
    else:
        assert_same_bits(payload, stored[f"{name}.payload"])
