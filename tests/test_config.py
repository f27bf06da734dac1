"""Options, configs and BytePS's keys, as people type them."""

import copy
import pickle

import numpy as np
import pytest

import hvd_compress as hc
from examples.custom_codec import Ternary
from hvd_compress import from_config
from tests.exchange.job import Job
from tests.support import CONFIGS, MAIN, assert_same_bits, make, normal


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hc.OneBit(eff=True), "no option 'eff'; the nearest is 'ef'"),
        (lambda: hc.OneBit(ef="yes"), "ef must be one of"),
        (lambda: hc.OneBit(scaling=False, rotate=True), "needs scaling=True"),
        (lambda: hc.OneBit(scaling="False"), "True or False"),
        (lambda: hc.OneBit(momentum=1), "below 1"),
        (lambda: hc.OneBit(momentum=float("nan")), "momentum must"),
        (lambda: hc.OneBit(weight_decay=-1), "at least 0"),
        (lambda: hc.OneBit(warmup_steps=0.5), "whole number"),
        (lambda: hc.OneBit(exclude=[3]), "name patterns"),
        (lambda: hc.OneBit(exchange="allreduce"), "exchange of onebit must be one of"),
        (lambda: hc.OneBit(wire_dtype="float16"), "wire_dtype of onebit"),
        (lambda: hc.OneBit(loss_scale=1024), "GradScaler or a callable"),
        (lambda: hc.OneBit(threads=0), "threads must"),
        (lambda: hc.OneBit(bucket_bytes=0), "bucket_bytes must"),
        (lambda: hc.Quantize(bits=3), "2, 4, 8"),
        (lambda: hc.Dithering(0), "levels must"),
        (lambda: hc.Dithering(partition="log"), "'linear', 'natural'"),
        (lambda: hc.TopK(0), "fraction between 0 and 1 or a whole count"),
        (lambda: hc.TopK(1.5), "fraction between 0 and 1 or a whole count"),
        (lambda: hc.RandomK(0.1, exchange="sharded"), "exchange of randomk"),
        (lambda: hc.PowerSGD(0), "rank must"),
        (lambda: hc.PowerSGD(exchange="gather"), "exchange of powersgd"),
        (lambda: hc.Auto(-1), "max_error must"),
        (lambda: hc.Compressor(Ternary), "an instance of a Codec"),
        (lambda: hc.Compressor(Ternary(), exchange="allreduce"), "exchange of ternary"),
        (lambda: hc.register(type("Mine", (hc.Codec,), {"name": "topk"})), "is taken"),
    ],
)
def test_wrong_options_fail_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


class Clashing(Ternary):
    def __init__(self, momentum=0.5):
        super().__init__()
        self.momentum = momentum


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: hc.OneBit(bucket_bytes=25), r"write bucket_bytes=25 \* 2\*\*20"),
        (lambda: hc.TopK(1.0), "sends one value of each tensor"),
        (lambda: from_config({"compressor": "randomk", "k": "1.0"}), "sends one value"),
        (lambda: hc.Compressor(Clashing()), "'momentum' has the name of a shared option"),
        (
            lambda: Job(lambda: hc.OneBit(exclude="embed*"), 2, {"model.embed.weight": (9,)}),
            r"'\*embed\*' would match 'model.embed.weight'",
        ),
    ],
)
def test_options_that_may_not_mean_what_they_seem_to_warn_once(build, message):
    with pytest.warns(UserWarning, match=message) as caught:
        build()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_their_plain_forms_do_not_warn():
    shapes = {"matrix": (20, 30), "vector": (30,)}
    job = Job(lambda: hc.TopK(1, bucket_bytes=25 * 2**20, exclude="mat*, vector"), 2, shapes)
    job.train([0])
    assert job.compressors[0].stats().tensors["vector"].method == "exact: excluded"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"compressor": "onebit", "ef": "vanilla", "scaling": "True"}, hc.OneBit()),
        ({"Compressor": " One-Bit ", "SCALING": "false", "ef": "None"}, hc.OneBit(False, ef=False)),
        ({"compressor": "1bit", "momentum": "Nesterov"}, hc.OneBit(momentum=0.9)),
        ({"compressor": "onebit", "momentum": "nesterov", "momentum_mu": ".8", "fp16": True},
         hc.OneBit(momentum=0.8)),
        ({"compressor": "TopK", "k": "1e-2", "fp16": "yes"}, hc.TopK(0.01, wire_dtype="float16")),
        ({"compressor": "top_k", "k": "1%", "ef": 0}, hc.TopK(0.01, ef=False)),
        ({"compressor": "randomk", "k": "3", "seed": "2020"}, hc.RandomK(3, seed=2020)),
        ({"compressor": "dithering", "k": "4", "partition": "Natural", "normalize": "L2"},
         hc.Dithering(4, "natural", "l2")),
        ({"fp16": "TRUE"}, hc.FP16()),
        ({"compressor": "onebit", "k": 1, "partition": "linear", "ef": "", "momentum": ""},
         hc.OneBit(ef=False)),
        ({"compressor": "topk", "k": 7, "scaling": False, "normalize": "max"}, hc.TopK(7)),
        ({"compressor": "", "k": 1, "scaling": True, "fp16": True}, hc.FP16()),
        ({"compressor": "onebit", "exclude": "w[1,2], b"}, hc.OneBit(exclude=["w[1,2]", "b"])),
        ({"compressor": "quantize", "bits": "8.0", "min-bytes": "0", "exclude": "Emb*, head"},
         hc.Quantize(8, min_bytes=0, exclude=["Emb*", "head"])),
        ({"compressor": "powersgd", "warm_start": None, "rank": ""}, hc.PowerSGD()),
        ({"compressor": "dithering", "k": "3", "levels": " "}, hc.Dithering(3)),
        ({"compressor": "topk", "k": 7, "fp16": "on", "wire_dtype": ""},
         hc.TopK(7, wire_dtype="float16")),
        ({"compressor": "onebit", "scaling": "None", "adam_correction": "none"},
         hc.OneBit(False, adam_correction=False)),
        ({"compressor": "powersgd", "warm_start": "NONE"}, hc.PowerSGD(warm_start=False)),
        ({"compressor": "ternary", "threshold": "0.5"}, hc.Compressor(Ternary(0.5))),
    ],
)  # fmt: skip
def test_typed_configs(typed, meant):
    got = from_config(typed)
    assert (type(got), got.get_config()) == (type(meant), meant.get_config())


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"compressor": "onebit", "scalling": True}, "the nearest is 'scaling'"),
        ({"compressor": "topq", "k": 1}, "the nearest is 'topk'"),
        ({"compresor": "onebit"}, "needs the key 'compressor'.*found 'compresor'"),
        ({"compressor": "topk"}, "needs the key 'k'"),
        ({"compressor": "topk", "k": None}, "needs the key 'k'"),
        ({"compressor": "topk", "k": "0,01"}, "k must be a number"),
        ({"compressor": "topk", "k": "100%"}, "below 100%"),
        ({"compressor": "topk", "k": 1, "K": 2}, "twice"),
        ({"compressor": "onebit", "momentum_mu": 0.9}, "goes with momentum='nesterov'"),
        ({"compressor": "onebit", "version": 2}, "upgrade hvd_compress"),
        ("onebit", "a config is a mapping"),
    ],
)
def test_wrong_configs_name_the_fix(typed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_config(typed)


@pytest.mark.parametrize("name", MAIN)
def test_any_key_may_be_left_empty_and_a_huge_number_is_refused_by_name(name):
    clean = from_config(CONFIGS[name]).get_config()
    for key in {*clean, "fp16", "momentum_mu"} - {"compressor", "exclude"}:
        for empty in ("", None) if key not in ("ef", *CONFIGS[name]) else ():
            assert from_config({**CONFIGS[name], key: empty}).get_config() == clean
        for huge in (10**400, -(10**400), "9" * 5000):
            with pytest.raises((TypeError, ValueError), match=key):
                from_config({**CONFIGS[name], key: huge})


def test_a_config_holds_resolved_defaults():
    config = hc.OneBit().get_config()
    assert (config["rotate"], config["ef"], config["min_bytes"]) == (True, "vanilla", "auto")
    assert config["bucket_bytes"] == "auto"
    assert (
        from_config({**config, "bucket_bytes": 16 << 20}).get_config()["bucket_bytes"] == 16 << 20
    )
    assert (hc.FP16().get_config()["ef"], hc.FP16().get_config()["min_bytes"]) == (False, 0)


@pytest.mark.parametrize("name", CONFIGS)
def test_repr_copy_and_pickle_keep_the_options(name):
    original = make(name, momentum=0.9, exclude="bias*")
    others = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for other in others + ([] if name == "none" else [eval(repr(original), vars(hc))]):
        assert (type(other), other.get_config()) == (type(original), original.get_config())


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8])
@pytest.mark.parametrize("name", [*CONFIGS, "ternary"])
def test_a_context_takes_numpys_integers(name, kind):
    codec, x = Ternary() if name == "ternary" else make(name).codec, normal(200)
    plain, typed = (hc.Context("w", n(0), (n(10), n(20)), n(200), n(1), n(1)) for n in (int, kind))
    payload = codec.encode(x, ctx=plain)
    assert_same_bits(codec.encode(x, ctx=typed), payload)
    assert_same_bits(
        codec.decode(payload, kind(200), ctx=typed), codec.decode(payload, 200, ctx=plain)
    )
