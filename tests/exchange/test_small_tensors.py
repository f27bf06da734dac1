"""Which tensors the defaults send exactly, and the warning when too many are."""

import pickle
import warnings

import numpy as np
import pytest

import hvd_compress as hc
from tests.support import CONFIGS

from .job import Job

ADAPTERS = {f"a{i}": shape for i, shape in enumerate([(8, 768), (768, 8)] * 24)}
IMAGE_NET = dict(
    zip(
        "abcdefgh", [(10, 1, 5, 5), (10,), (20, 10, 5, 5), (20,), (50, 320), (50,), (10, 50), (10,)]
    )
)


def stats_of(compressor, shapes):
    job = Job(compressor, 2, shapes)
    job.train([0])
    return job.compressors[0].stats()


def exact(stats):
    return {name for name, tensor in stats.tensors.items() if tensor.method.startswith("exact")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shapes", "kept"), [(ADAPTERS, ""), (IMAGE_NET, "bdfh")])
def test_models_of_small_tensors_save_bytes(shapes, kept):
    stats = stats_of(hc.OneBit, shapes)
    assert stats.ratio > 25 and exact(stats) == set(kept)


def test_beside_large_tensors_small_ones_stay_exact():
    assert exact(stats_of(hc.OneBit, {"w": (2048, 2048), "b": (16383,), "c": (16384,)})) == {"b"}


@pytest.mark.parametrize("seed", range(12))
def test_exact_tensors_are_the_smallest_and_cost_little(seed):
    rng = np.random.default_rng(seed)
    shapes = {f"t{i}": (int(n),) for i, n in enumerate(np.exp(rng.uniform(0, 11, 20)))}
    config = CONFIGS[["onebit", "quantize-4", "topk"][seed % 3]]
    auto, none = (
        stats_of(lambda m=m: hc.from_config({**config, "min_bytes": m}), shapes)
        for m in (" Auto", 0)
    )
    assert auto.wire_bytes <= none.wire_bytes + max(none.wire_bytes / 8, 512) + 64
    assert max(shapes[n] for n in exact(auto)) < min(shapes[n] for n in shapes.keys() - exact(auto))


def test_a_number_keeps_its_meaning_and_its_checkpoint_loads_under_the_default(tmp_path):
    shapes = {"large": (130, 130), **dict(list(ADAPTERS.items())[:2])}
    old = hc.OneBit(min_bytes=65536)
    job = Job([hc.from_config(old.get_config()), pickle.loads(pickle.dumps(old))], 2, shapes)
    job.train([0])
    assert exact(job.compressors[0].stats()) == {"a0", "a1"}
    job.save(tmp_path / "state")
    (new := Job(hc.OneBit, 2, shapes)).load(tmp_path / "state")
    np.testing.assert_array_equal(new.train([1])["large"], job.train([1])["large"])
    assert not exact(new.compressors[0].stats())


@pytest.mark.parametrize(
    ("compressor", "cause"),
    [
        (lambda: hc.OneBit(min_bytes=65536), "smaller than min_bytes, such as 'a"),
        (lambda: hc.OneBit(exclude="a1*"), "match `exclude`, such as 'a1"),
        (lambda: hc.PowerSGD(rank=8, min_bytes=0), "not worth factoring"),
    ],
)
def test_a_ratio_far_below_the_codecs_gets_one_warning(compressor, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Job(compressor, 2, ADAPTERS).train(range(3))
    (warning,) = caught
    assert cause in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_a_warm_up_and_a_single_rank_get_no_warning():
    Job(lambda: hc.OneBit(warmup_steps=2), 2, ADAPTERS).train(range(3))
    Job(lambda: hc.OneBit(min_bytes=65536), 1, ADAPTERS).train([0])
