"""TensorFlow's and Keras's adaptive optimizers take dense training's steps on noisy means."""

import horovod.tensorflow as hvd
import numpy as np
import pytest
import tensorflow as tf

from tests.support import make, normal

from .routes_tensorflow import KERAS_3, keras
from .world import RANK, assert_equal_on_all_ranks

SHAPE, STEPS = (64, 128), 12
OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(0.01),
    "scheduled AdamW": lambda: keras.optimizers.AdamW(
        keras.optimizers.schedules.CosineDecay(0.01, 50), weight_decay=1.0
    ),
    "Adagrad": lambda: keras.optimizers.Adagrad(0.01, initial_accumulator_value=1.0),
    "v1": lambda: tf.compat.v1.train.RMSPropOptimizer(0.01, decay=0.5),
    **({} if KERAS_3 else {"legacy": lambda: keras.optimizers.legacy.Adam(0.01)}),
}


def trained(compression, optimizer, how):
    """How far a weight has gone, on a gradient of which a fifth is the same in each step."""
    variable = keras.Variable if KERAS_3 and how == "optimizer" else tf.Variable
    weight = variable(tf.ones(SHAPE), name="w")
    if how == "optimizer":
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight * x)
        if how != "optimizer":
            tape = hvd.DistributedGradientTape(tape, compression=compression)
        return tape.gradient(loss, [weight])

    if how == "a graph for the tape alone":
        gradients = tf.function(gradients, autograph=False)

    def step(x):
        optimizer.apply_gradients(zip(gradients(x), [weight]))

    if how == "optimizer":
        step = tf.function(step, autograph=False)
    for number in range(STEPS):
        step(tf.constant(normal(SHAPE, number, RANK) + np.float32(0.2)))
    assert_equal_on_all_ranks([weight.numpy()])
    return 1 - float(weight.numpy().mean())


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "tape") for name in OPTIMIZERS),
        *((name, "optimizer") for name in OPTIMIZERS if name not in ("Adam", "v1")),
        ("Adam", "a graph for the tape alone"),
    ],
)
def test_the_weights_go_as_far_as_in_dense_training(name, how):
    dense, ours, uncorrected = (
        trained(make("onebit", **options), OPTIMIZERS[name](), way)
        for options, way in (
            ({"exclude": "*"}, "tape"),
            ({}, how),
            ({"adam_correction": False}, "tape"),
        )
    )
    assert abs(ours - dense) < abs(uncorrected - dense) / 3


def test_each_models_gain_is_that_of_its_own_last_exchange():
    weights = [tf.Variable(tf.zeros(SHAPE), name=name) for name in "ab"]
    optimizers = [keras.optimizers.Adam(1.0, 0.0, 0.0) for _ in weights]

    @tf.function(autograph=False)
    def update(means):
        for optimizer, own, weight in zip(optimizers, means, weights):
            optimizer.apply_gradients(zip(own, [weight]))

    for compression, wanted in ((make("onebit", exclude="b*"), 1.31), (make("fp16"), 1)):
        means, before = [], [weight.numpy() for weight in weights]
        for weight in weights:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * normal(SHAPE, RANK))
            tape = hvd.DistributedGradientTape(tape, compression=compression)
            means.append(tape.gradient(loss, [weight]))
        update(means)
        steps = [np.median(abs(weight.numpy() - old)) for weight, old in zip(weights, before)]
        assert steps == pytest.approx([wanted, 1], abs=1e-3)


def test_sgd_and_an_update_that_follows_no_exchange_are_left_alone():
    ours, plain = (
        trained(make("onebit", adam_correction=on), keras.optimizers.SGD(0.1), "tape")
        for on in (True, False)
    )
    assert ours == plain
    weight, optimizer = tf.Variable(tf.zeros(SHAPE), name="w"), keras.optimizers.Adam(1.0, 0.0, 0.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight * normal(SHAPE, RANK))
    means = hvd.DistributedGradientTape(tape, compression=make("onebit")).gradient(loss, [weight])
    steps = []
    for _ in range(2):
        before = weight.numpy()
        optimizer.apply_gradients(zip(means, [weight]))
        steps.append(np.median(abs(weight.numpy() - before)))
    assert steps == pytest.approx([1.31, 1], abs=1e-3)
