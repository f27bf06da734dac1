"""What TensorFlow's loops may do with the means, under lossy codecs."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_compress as hc
from tests.habits import CLIP, RATE, SHAPES, Script
from tests.model import pending
from tests.preemptions import Preemptions
from tests.support import make, normal, relative_error, seeds

from .routes_tensorflow import KERAS_3, keras
from .world import RANK, SIZE, assert_equal_on_all_ranks, hvd

SEEDS = seeds("200:220")


def variables(variable=tf.Variable):
    return [variable(normal(s, i), name=name) for i, (name, s) in enumerate(SHAPES.items())]


def by_name(weights):
    return {name: weight.numpy() for name, weight in zip(SHAPES, weights)}


def gradients_of(weights, batch, compression=None, scale=lambda loss: loss):
    with tf.GradientTape() as tape:
        loss = scale(sum(tf.reduce_sum(w * g) for w, g in zip(weights, batch)))
    tape = hvd.DistributedGradientTape(tape, compression=compression) if compression else tape
    return tape.gradient(loss, weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_untidy_loop_loses_and_replays_nothing(seed):
    habits = "plain", "rare", "burst", "skip", "overflow", "restore"
    script = Script(seed, habits, RANK, SIZE, hvd.allgather_object, may_sum=True)
    weights = variables()
    saved = by_name(weights)

    def step(batches, applies, clips):
        parts = [gradients_of(weights, batch, script.compression) for batch in batches]
        # In a graph, `tf.add_n` may add in another order on each rank.
        means = parts[0] if len(parts) == 1 else [tf.reduce_sum(each, 0) for each in zip(*parts)]
        factor = tf.where(clips, tf.minimum(1.0, CLIP / tf.linalg.global_norm(means)), 1.0)
        for weight, mean in zip(weights, means):
            weight.assign_sub(tf.where(applies, RATE * factor * mean, 0.0))
        return factor

    run = tf.function(step, autograph=False) if seed % 5 == 0 else step
    for number, kind in enumerate(script.kinds):
        if kind == "restore":
            for weight, value in zip(weights, saved.values()):
                weight.assign(value)
            script.restored()
        before = by_name(weights)
        batches = [script.batch(number, part).values() for part in range(script.passes)]
        flags = map(tf.constant, (kind not in ("skip", "overflow"), "burst" in kind))
        factor = run([list(map(tf.constant, batch)) for batch in batches], *flags)
        script.note(number, before, by_name(weights), float(factor))
    assert_equal_on_all_ranks(by_name(weights).values())


def own_batch(step, gain=1):
    return [gain * normal(shape, step, RANK, i) for i, shape in enumerate(SHAPES.values())]


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_a_tapes_norms_are_those_of_the_exact_mean(graph):
    weights, compression = variables(), make("sketch", ef=False)

    def norms(batch, compression):
        means = gradients_of(weights, batch, compression)
        clipped, norm = tf.clip_by_global_norm(means, 1.0)
        alone = tf.clip_by_norm(means[0], 1.0)
        return norm, *(tf.norm(means[0]) / tf.norm(each) for each in (clipped[0], alone))

    run = tf.function(norms, autograph=False) if graph else norms
    np.testing.assert_allclose(
        run(own_batch(0), compression), norms(own_batch(0), hvd.Compression.none), rtol=0.12
    )


@pytest.mark.parametrize("rule", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("name", ["onebit", "sketch"])
def test_keras_clips_as_in_dense_training_and_replays_no_burst(name, rule):
    """Along the exact means, the weights get as far as dense training takes them."""
    progress = []
    for compression in (make(name), make("none")):
        weights = variables(keras.Variable if KERAS_3 else tf.Variable)
        plain = keras.optimizers.SGD(1.0, **{rule: 1.0})
        optimizer = hvd.DistributedOptimizer(plain, compression=compression)
        start, total = weights[0].numpy(), 0
        for step in range(30):
            batch = own_batch(step, 1e4 if step < 3 else 1)
            optimizer.apply_gradients(zip(map(tf.constant, batch), weights))
            total += sum(hvd.allgather_object(own_batch(step)[0]))
        progress.append(np.vdot(start - weights[0].numpy(), total))
    assert progress[0] == pytest.approx(progress[1], rel=0.15)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("kind", ["momentum", "adam"])
def test_a_large_gradient_is_delivered_whole_unless_the_loop_clips_it(kind, clips):
    weights, compression = variables(keras.Variable if KERAS_3 else tf.Variable), make("topk")
    optimizer = keras.optimizers.Adam() if kind == "adam" else keras.optimizers.SGD(1e-3, 0.9)
    owed = 0
    for step in range(12):
        batch = own_batch(step, 1000 if step == 8 else 1)
        means = gradients_of(weights, batch, compression)
        owed += hvd.allreduce(tf.constant(batch[0])) - means[0]
        means = tf.clip_by_global_norm(means, 200.0)[0] if clips else means
        optimizer.apply_gradients(zip(means, weights))
    state = compression.state_dict()
    left = sum(
        hvd.allgather_object(pending(state, next(k for k in state["tensors"] if "first" in k)))
    )
    assert relative_error(left, owed) == pytest.approx(float(clips), abs=0.02)


def test_a_plain_optimizer_clips_a_tapes_means_as_exact_ones():
    weights = variables(keras.Variable if KERAS_3 else tf.Variable)
    start, means = weights[0].numpy(), gradients_of(weights, own_batch(0), make("sketch", ef=False))
    keras.optimizers.SGD(1.0, global_clipnorm=1.0).apply_gradients(zip(means, weights))
    exact = tf.linalg.global_norm([hvd.allreduce(tf.constant(g)) for g in own_batch(0)])
    factor = np.linalg.norm(means[0]) / np.linalg.norm(start - weights[0].numpy())
    assert factor == pytest.approx(float(exact), rel=0.12)


def test_keras_survives_an_infinity_that_it_clips_by_value():
    weights, batch = variables(keras.Variable if KERAS_3 else tf.Variable), own_batch(0)
    batch[0][1, 2] = np.inf if RANK else 0
    plain = keras.optimizers.SGD(1.0, clipvalue=1.0)
    optimizer = hvd.DistributedOptimizer(plain, compression=make("onebit"))
    optimizer.apply_gradients(zip(map(tf.constant, batch), weights))
    assert all(np.isfinite(weight.numpy()).all() for weight in weights)


def test_a_tape_finds_the_loss_scale_of_keras():
    compression = make("onebit")
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64)
    scale = optimizer.scale_loss if KERAS_3 else optimizer.get_scaled_loss
    gradients_of(variables(), own_batch(0), compression, scale)
    assert compression.state_dict()["tensors"]["first"]["unit"] == 1 / 64


def test_a_compressor_that_is_made_anew_for_each_step_is_refused():
    def train(compression):
        weights = variables()
        for step in range(3):
            for weight, mean in zip(weights, gradients_of(weights, own_batch(step), compression())):
                weight.assign_sub(mean)

    train(hc.FP16)
    with pytest.raises(ValueError, match="Make it once, before the loop"):
        train(hc.OneBit)


class Preemptible:
    """A job of `Preemptions`, with a tape. Its gradients come all at once."""

    retries = False

    def __init__(self, compression, weights):
        self._compression = compression
        self._variables = {name: tf.Variable(values, name=name) for name, values in weights.items()}

    def weights(self):
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def step(self, batch, reach):
        reach("before")
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(self._variables[name] * g) for name, g in batch.items())
        reach("within")
        tape = hvd.DistributedGradientTape(tape, compression=self._compression)
        means = tape.gradient(loss, self._variables)
        if self._compression.stats().steps > 1:  # Until it has seen one, a tape expects no update.
            reach("between")
        for name, mean in means.items():
            self._variables[name].assign_sub(0.125 * mean)
        reach("after")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_state_is_that_of_the_weights_at_any_point_of_a_step(seed, tmp_path):
    Preemptions(seed, RANK, hvd.size(), Preemptible, tmp_path).run()
