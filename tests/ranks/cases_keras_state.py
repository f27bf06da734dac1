"""Which state a Keras job starts from, and which weight gets it."""

import numpy as np
import pytest

import hvd_compress as hc
from hvd_compress.keras import CompressionCallback
from tests.support import FIXTURES, assert_same_bits, make, normal, seeds

from .cases_keras import X, Y, assert_same_weights, compiled, fit, hvd_keras, network
from .routes_tensorflow import keras, tf
from .world import RANK, hvd

EAGER = {"run_eagerly": True}  # Tracing would take most of these cases' time.


def job(compression=None, weights_of=None):
    model = compiled(compression or make("onebit"), how=EAGER)
    if weights_of:
        model.set_weights(weights_of.get_weights())
    return model


def saving(path):
    return {"callbacks": [CompressionCallback(path=path)]}


@pytest.mark.filterwarnings("error:The residuals")
@pytest.mark.parametrize("earlier", ["onebit", "topk"])
def test_a_new_job_takes_nothing_from_an_earlier_ones_file(earlier, tmp_path):
    fit(job(make(earlier)), X, 1000 * Y, **saving(path := tmp_path / "state"))
    fit(again := job(), **saving(path)), fit(clean := job())
    assert_same_weights(again, clean)


def test_a_job_with_the_saved_weights_resumes_at_epoch_0_too_with_a_path_on_rank_0_alone(tmp_path):
    path = None if RANK else tmp_path / "state"
    fit(straight := job(), **saving(path))
    fit(resumed := job(weights_of=straight), **saving(path)), fit(straight)
    assert_same_weights(resumed, straight)


def test_a_resume_from_other_weights_than_the_last_starts_from_zero(tmp_path, recwarn):
    fit(model := job(), **saving(path := tmp_path / "state"))
    resumed = job(weights_of=model)
    fit(model, X, 1000 * Y, **saving(path))
    history = fit(resumed, initial_epoch=1, epochs=2, **saving(path))
    assert history["loss"][0] < 2
    assert any("saved with other weights" in str(w.message) for w in recwarn) == (RANK == 0)


def test_state_that_cannot_be_saved_leaves_the_users_checkpoint(tmp_path):
    own = keras.callbacks.ModelCheckpoint(str(tmp_path / "a.weights.h5"), save_weights_only=True)
    (tmp_path / "1").mkdir()
    with pytest.warns(UserWarning, match="lacks the compressor's state.*directory"):
        fit(job(), callbacks=[CompressionCallback(path=tmp_path / "{epoch}"), own])
    assert (tmp_path / "a.weights.h5").exists()


@pytest.mark.parametrize("phases", ["head both both", "base head head both", "base head both"])
@pytest.mark.parametrize("outputs", [20, 3])
def test_each_layer_gets_its_state_back_whenever_it_was_trained(phases, outputs, tmp_path):
    """Only rank 0 of the resumed job has the weights at first, as is usual under Horovod."""

    def train(model, compression, epoch, path=None):
        for layer, name in zip(model.layers, ("base", "head")):
            layer.trainable = phases[epoch] in (name, "both")
        compiled(compression, model=model, how=EAGER)
        fit(model, X, X[:, :outputs], initial_epoch=epoch, epochs=epoch + 1, **saving(path))

    straight, resumed = (
        keras.Sequential([keras.Input((20,)), *map(keras.layers.Dense, (20, outputs))])
        for _ in range(2)
    )
    phases, first, second, path = phases.split(), make("onebit"), make("onebit"), tmp_path / "state"
    stop = 1 if phases == ["base", "head", "both"] else 2
    for epoch in range(stop):
        train(straight, first, epoch, path)
    if stop == 2:  # The callback has not seen these weights.
        hc.load(second, path)
    if RANK == 0:
        resumed.set_weights(straight.get_weights())
    for epoch in range(stop, len(phases)):
        train(straight, first, epoch), train(resumed, second, epoch, path)
    assert_same_weights(resumed, straight)


@pytest.mark.parametrize("seed", seeds("200:220")[::2])
def test_a_fit_that_is_stopped_anywhere_leaves_dense_trainings_checkpoints(seed, tmp_path, recwarn):
    """It resumes bit-equal from the last of them, unless the stop came before our file."""
    rng = np.random.default_rng(seed)
    hook = rng.choice(["on_epoch_begin", "on_train_batch_end", *["on_epoch_end"] * 2])
    error, order = [OSError, KeyboardInterrupt][rng.integers(2)], rng.permutation(3)
    data, calls = (X[:32], Y[:32]), []

    def stop(*arguments, **named):
        calls.append(None)
        if len(calls) == (3 if "batch" in hook else 2):  # Within the second epoch.
            raise error("the script's own")

    def stopped(model, folder, ours):
        calls.clear()
        file = str(folder / "{epoch}.weights.h5")
        own = keras.callbacks.ModelCheckpoint(file, save_weights_only=True)
        callbacks = [own, keras.callbacks.LambdaCallback(**{hook: stop}), ours]
        with pytest.raises(error, match="the script's own"):
            fit(model, *data, epochs=3, callbacks=[callbacks[number] for number in order])
        return sorted(path.name for path in folder.glob("*.h5"))

    (dense := network()).compile("sgd", "mse", **EAGER)
    path, resumed = tmp_path / "state-{epoch}", job()
    files = stopped(job(), tmp_path, CompressionCallback(path=path))
    (folder := tmp_path / "dense").mkdir()
    assert files == stopped(dense, folder, keras.callbacks.Callback())
    fit(straight := job(), *data, epochs=(epoch := len(files)))
    resumed.load_weights(str(tmp_path / files[-1]))
    if not hvd.broadcast_object((tmp_path / f"state-{epoch}").exists()):
        assert list(order) == [0, 1, 2]
        straight = job(weights_of=straight)
    fit(resumed, *data, initial_epoch=epoch, epochs=3, **saving(path))
    fit(straight, *data, initial_epoch=epoch, epochs=3)
    assert_same_weights(resumed, straight)
    warned = any("started from zero" in str(warning.message) for warning in recwarn)
    assert warned == (RANK == 0 and hook == "on_epoch_end" and list(order) == [0, 1, 2])


def test_a_new_head_on_an_earlier_jobs_frozen_layers_starts_afresh(tmp_path):
    def on_top(layers, outputs):
        model = keras.Sequential([keras.Input((20,)), *layers, keras.layers.Dense(outputs)])
        compiled(compression := make("onebit"), model=model, how=EAGER)
        fit(model, X, X[:, :outputs], **saving(tmp_path / "state"))
        return sorted(tensor["step"] for tensor in compression.state_dict()["tensors"].values())

    on_top(base := [keras.layers.Dense(20) for _ in range(3)], 1)
    for layer in base:
        layer.trainable = False
    assert set(on_top(base, 10)) == {4}


def test_a_model_of_embeddings_alone_resumes_bit_equal_and_past_its_warm_up(tmp_path):
    def start():
        model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(99, 20)])
        return compiled(make("onebit", warmup_steps=2), model=model, how=EAGER)

    straight, resumed, tokens = start(), start(), np.arange(64) + RANK
    fit(straight, tokens, X, **saving(tmp_path / "state"))
    resumed.set_weights(straight.get_weights())
    fit(resumed, tokens, X, **saving(tmp_path / "state")), fit(straight, tokens, X)
    assert_same_weights(resumed, straight)


class Pair(keras.Model):
    """Two networks, each with an optimizer and a compressor of its own."""

    def __init__(self):
        super().__init__()
        self.nets = [network(seed) for seed in range(2)]
        self.trainers = [
            hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1), compression=make("onebit"))
            for _ in self.nets
        ]
        self.compile(**EAGER)

    def get_weights(self):
        return [weight for net in self.nets for weight in net.get_weights()]

    def train_step(self, data):
        for net, optimizer in zip(self.nets, self.trainers):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((net(data[0]) - data[1]) ** 2)
            weights = net.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"error": loss}


def test_the_callback_saves_and_counts_every_compressor(tmp_path):
    straight, resumed, path = Pair(), Pair(), tmp_path / "state-{epoch}.hvdc"
    history = fit(straight, **saving(path))
    sent = sum(optimizer.compression.stats().wire_bytes for optimizer in straight.trainers)
    assert history["compression_bytes"] == [sent]
    for source, target in zip(straight.nets, resumed.nets):
        target.set_weights(source.get_weights())
    fit(resumed, initial_epoch=1, epochs=2, **saving(path)), fit(straight)
    assert_same_weights(resumed, straight)


@pytest.mark.parametrize("same", [True, False])
def test_format_4_opens_whole_and_knows_its_weights(same):
    stored = np.load(FIXTURES / "marks-4.npz")
    weight = tf.Variable(stored["weight"], name="weight")
    weight[0, 3].assign(weight[0, 3] + (not same))
    hc.load(compression := make("onebit"), FIXTURES / "marks-4.hvdc")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(1e-36 * weight)  # Rows with no gradient at all would get no mean.
    mean = hvd.DistributedGradientTape(tape, compression=compression).gradient(loss, weight)
    np.testing.assert_array_equal(mean, same * stored["next"])
    assert stored["next"].any()


def test_embeddings_are_compressed_and_untouched_rows_stay_still():
    tokens = np.random.default_rng(RANK).integers(900, size=(64, 40))
    table = keras.layers.Embedding(1000, 32)
    model = keras.Sequential([keras.Input((40,), dtype="int64"), table, keras.layers.Flatten()])
    table.set_weights([before := normal((1000, 32))])
    compiled(compression := hc.OneBit(), keras.optimizers.Adam(0.2), model)
    history = fit(model, tokens, np.zeros((64, 40 * 32)), epochs=5)
    assert_same_bits(table.get_weights()[0][900:], before[900:])
    assert history["loss"][-1] < 0.2 * history["loss"][0] and compression.stats().ratio > 11
    assert 0.3 < compression.stats().relative_error < 0.6
