"""The study's GPT under Keras's AdamW, dense and with `OneBit()`.

horovodrun -np 4 python -m benchmarks.convergence.in_keras
"""

from __future__ import annotations

import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from horovod.tensorflow import allgather_object
from tensorflow import keras

import hvd_compress

from .tasks import Gpt

_TASK, _HEADS = Gpt(), 4


class Model(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        width, layers, small = _TASK.width, keras.layers, keras.initializers.RandomNormal
        self.embed = self.add_weight((_TASK.words, width), small(stddev=0.02), name="embed")
        self.place = self.add_weight((_TASK.length, width), small(stddev=0.02), name="place")
        self.blocks = [
            [
                *(layers.LayerNormalization(), layers.MultiHeadAttention(_HEADS, width // _HEADS)),
                *(
                    layers.LayerNormalization(),
                    layers.Dense(4 * width, "relu"),
                    layers.Dense(width),
                ),
            ]
            for _ in range(_TASK.layers)
        ]
        self.norm = layers.LayerNormalization()

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        x = tf.gather(self.embed, tokens) + self.place
        for first_norm, attention, second_norm, up, down in self.blocks:
            x += attention(normed := first_norm(x), normed, use_causal_mask=True)
            x += down(up(second_norm(x)))
        return tf.einsum("btw,vw->btv", self.norm(x), self.embed)


def train(seed: int, coded: bool) -> tuple[float, float]:
    """The held-out loss and the ratio. Dense training is one rank with the whole batch."""
    keras.utils.set_random_seed(seed)
    steps, (rank, ranks) = _TASK.steps[hvd.size()], (hvd.rank(), hvd.size()) if coded else (0, 1)
    rise = round(_TASK.warm_share * steps)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - rise, warmup_target=_TASK.rate, warmup_steps=rise
    )
    optimizer = keras.optimizers.AdamW(schedule, 0.01, global_clipnorm=_TASK.clip)
    compression = hvd_compress.OneBit(seed=seed)
    if coded:  # The tied embedding's gradient comes as slices, which cover all of it.
        optimizer = hvd.DistributedOptimizer(
            optimizer, compression=compression, sparse_as_dense=True
        )
    model, loss = Model(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)
    for step in range(steps):
        model.train_on_batch(*(part.numpy() for part in _TASK.batch(seed, step, rank, ranks)))
    held_out = _TASK.draw(np.random.default_rng(0), _TASK.held_out, part=1)
    score = model.evaluate(*(part.numpy() for part in held_out), batch_size=128, verbose=0)
    return score, compression.stats().ratio


def main() -> None:
    hvd.init()
    seeds = range(_TASK.seeds)
    ours, ratios = np.transpose([train(seed, coded=True) for seed in seeds])
    own = [train(seed, coded=False)[0] for seed in seeds[hvd.rank() :: hvd.size()]]
    dense = np.concatenate(allgather_object(own))
    if hvd.rank() == 0:
        gap = ours.mean() / dense.mean() - 1
        print(f"dense {dense.round(4)}, OneBit {ours.round(4)}: {gap:+.2%} at {ratios.mean():.1f}")


if __name__ == "__main__":
    main()
