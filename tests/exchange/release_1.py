"""The runs whose means tests/fixtures/means-1.json records, as the first release gave them.

The inputs come from integer arithmetic alone, so that they are the same on every platform.
"""

import hashlib
import itertools

import ml_dtypes
import numpy as np

import hvd_compress
from examples.custom_codec import Ternary
from tests.support import CONFIGS

SHAPES = {"big": (130, 77), "tiny": (7,), "conv": (8, 6, 5, 5), "empty": (0,), "odd": (4097,)}
#: The loss scale and the learning rate of each step. In step 3 one rank overflows.
STEPS = [(1, 1), (8, 0.5), (2, 0), (2, 0.5), (2, 2), (1, 1)]
VARIANTS = {
    "plain": ({}, "float32", False),
    "momentum": ({"ef": "corrected", "momentum": 0.9, "weight_decay": 0.1}, "bfloat16", False),
    "summed": ({"weight_decay": 0.1, "warmup_steps": 1, "exclude": "odd"}, "float16", True),
    "unfed": ({"ef": False, "momentum": 0.5, "bucket_bytes": 1 << 20}, "float32", True),
}


def runs(names):
    """Each run's label, config, ranks, dtype, and whether it sums."""
    for name, variant, ranks in itertools.product(names, VARIANTS, (2, 3, 4)):
        options, dtype, summed = VARIANTS[variant]
        config = CONFIGS.get(name, {"compressor": Ternary.name})
        config = {**config, "min_bytes": 100, "bucket_bytes": 20_000, "seed": 5, **options}
        for exchange in hvd_compress.from_config(config).codec.exchanges:
            label = f"{name} {exchange} {variant} {ranks}"
            yield label, {**config, "exchange": exchange}, ranks, dtype, summed


def values(dtype, *seed):
    """A flat array for each tensor, with magnitudes over three decades."""
    arrays = []
    for name, shape in SHAPES.items():
        raw = hashlib.shake_128(repr((name, seed)).encode()).digest(4 * int(np.prod(shape)))
        number, exponent = np.frombuffer(raw, "<i2").reshape(-1, 2).T
        x = np.ldexp(number.astype(np.float32), -12 - (exponent & 7))
        arrays.append(x.astype(getattr(ml_dtypes, dtype, dtype)))
    return arrays


def digest(step, ranks, dtype):
    """`step(gradients, weights, scale, rate)` leaves the means in each rank's gradients."""
    total = hashlib.blake2b(digest_size=8)
    for number, (scale, rate) in enumerate(STEPS):
        gradients = [values(dtype, number, rank) for rank in range(ranks)]
        if number == 3:
            gradients[1][0][5] = np.inf
        step(gradients, values(dtype, number), scale, rate)
        for mean in [] if number == 3 else itertools.chain(*gradients):
            total.update(mean.tobytes())
    return total.hexdigest()
