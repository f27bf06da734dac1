"""What the first release computed and stored is what this one computes and opens."""

import json
import pickle

import pytest

import hvd_compress as hc
from benchmarks.inprocess import Cluster
from hvd_compress.exchange.scales import Scales
from hvd_compress.state import Arenas, TensorSpec
from tests.support import FIRST_CONFIGS, FIXTURES, assert_same_bits, normal

from .release_1 import SHAPES, digest, runs

LATER_OPTIONS = ("hierarchical", "adam_correction")


# PowerSGD is left out, since BLAS libraries round differently.
@pytest.mark.parametrize("name", [n for n in (*FIRST_CONFIGS, "ternary") if "powersgd" not in n])
def test_the_means_have_the_same_bits(name, monkeypatch):
    # In that release, an overflow zeroed the residuals, and all scales were 1.
    monkeypatch.setattr(Scales, "sample", lambda _: None)
    monkeypatch.setattr(Arenas, "back_up", lambda *_: None)
    stored = json.loads((FIXTURES / "means-1.json").read_text())
    for label, config, ranks, dtype, summed in runs([name]):
        specs = [TensorSpec(key, shape, dtype) for key, shape in SHAPES.items()]
        cluster = Cluster([hc.from_config(config) for _ in range(ranks)], specs, summed=summed)
        assert digest(cluster.step, ranks, dtype) == stored[label], label


def test_pickled_compressors_open_whole():
    stored = pickle.loads((FIXTURES / "compressors-1.pickle").read_bytes())
    assert len(stored) == 5
    for compression, config, state in stored.values():
        no_local_steps = {"local_steps": 0, "outer_lr": 1, "outer_momentum": 0}
        later = dict.fromkeys(LATER_OPTIONS, False) | no_local_steps
        assert compression.get_config() == config | later
        fresh, x = hc.from_config(config), normal(900)
        assert_same_bits(compression.codec.encode(x), fresh.codec.encode(x))
        arrays = compression.state_dict()["tensors"]["w"]["arrays"]
        assert arrays.keys() == state["tensors"]["w"]["arrays"].keys()
        for field, array in arrays.items():
            assert_same_bits(array, state["tensors"]["w"]["arrays"][field])
