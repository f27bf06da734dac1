"""The held-out loss of two Keras models that are mostly embeddings, and the bytes that they send.

horovodrun -np 2 python -m benchmarks.embeddings [--seeds 3]
"""

from __future__ import annotations

import argparse
import collections
import os
import re
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
from tensorflow import keras

import hvd_compress

_KNOWN, _ALL, _WIDTH = 200_000, 220_000, 32
Task = tuple[keras.Model, np.ndarray, np.ndarray, object]


def ratings(rng: np.random.Generator) -> Task:
    """A matrix of rank 6 with noise, of 2,000 users and 3,000 items of which a few are popular."""
    users, items = rng.normal(size=(2000, 6)), rng.normal(size=(3000, 6))
    weights = np.arange(1, 3001) ** -0.8
    user, item = rng.integers(2000, size=_ALL), rng.choice(3000, _ALL, p=weights / weights.sum())
    targets = (users[user] * items[item]).sum(1) / 6**0.5 + 0.3 * rng.normal(size=_ALL)
    pair = keras.Input((2,), dtype="int64")
    rows = [keras.layers.Embedding(n, _WIDTH)(pair[:, k]) for k, n in enumerate((2000, 3000))]
    return keras.Model(pair, keras.layers.Dot(1)(rows)), np.stack([user, item], 1), targets, "mse"


def words(rng: np.random.Generator) -> Task:
    """The word after four others in Python's standard library, if it is among the 255 commonest."""
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    text = re.findall(r"\w+", " ".join(file.read_text("utf-8") for file in files))[: _ALL + 4]
    common = collections.Counter(text).most_common(9999)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    tokens = np.array([numbers.get(word, 0) for word in text])
    runs = tokens[rng.permutation(_ALL)[:, None] + np.arange(5)]
    layers = keras.layers.Embedding(10_000, _WIDTH), keras.layers.Flatten(), keras.layers.Dense(256)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
    return model, runs[:, :4], runs[:, 4].clip(max=255), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    hvd.init()
    own = slice(hvd.rank(), _KNOWN, hvd.size())
    for task in (ratings, words):
        for name in ("none", "onebit"):
            losses = []
            for seed in seeds:
                keras.utils.set_random_seed(seed)
                model, x, y, loss = task(np.random.default_rng(seed))
                compression = hvd_compress.from_config({"compressor": name})
                adam = keras.optimizers.Adam(0.005)
                model.compile(hvd.DistributedOptimizer(adam, compression=compression), loss)
                model.fit(x[own], y[own], batch_size=256, epochs=3, verbose=0)
                losses.append(model.evaluate(x[_KNOWN:], y[_KNOWN:], batch_size=5000, verbose=0))
            if hvd.rank() == 0:
                sent = compression.stats().wire_bytes / compression.stats().steps
                print(f"{task.__name__}, {name}: {np.mean(losses):.4f} at {sent:.0f} bytes a step")


if __name__ == "__main__":
    main()
