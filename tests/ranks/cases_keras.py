"""Keras: `fit`, custom loops, the callback and saved models."""

import csv
import os
import sys

import horovod.keras
import horovod.tensorflow.keras
import numpy as np
import pytest
import tensorflow as tf

import hvd_compress as hc
from hvd_compress.keras import CompressionCallback
from hvd_compress.keras.optimizer import prepare
from hvd_compress.tensorflow import Compression
from tests.support import FIXTURES, assert_same_bits, make, normal

from .routes_tensorflow import KERAS_3, keras
from .world import RANK, assert_equal_on_all_ranks, hvd

hvd_keras = horovod.tensorflow.keras
X = normal((64, 20), RANK)
Y = X[:, :3]


def network(seed=0):
    layers = keras.layers.Dense(64, "tanh"), keras.layers.Dense(3, dtype="float32")
    model = keras.Sequential([keras.Input((20,)), *layers])
    model.set_weights([normal(w.shape, seed, i) / 8 for i, w in enumerate(model.get_weights())])
    return model


def compiled(compression, optimizer=None, model=None, entry=hvd_keras, how=None, **options):
    optimizer = optimizer or keras.optimizers.SGD(0.1)
    model = model or network()
    model.compile(
        entry.DistributedOptimizer(optimizer, compression=compression, **options),
        "mse",
        **how or {},
    )
    return model


def fit(model, x=X, y=Y, **how):
    """Four steps an epoch. Ranks see different data and must end equal."""
    history = model.fit(x, y, **{"batch_size": 16, "shuffle": False, "verbose": 0, **how}).history
    assert_equal_on_all_ranks(model.get_weights())
    return history


def assert_same_weights(model, other, atol=0.0):
    for got, wanted in zip(model.get_weights(), other.get_weights()):
        np.testing.assert_allclose(got, wanted, atol=atol, rtol=0)


@pytest.mark.parametrize("entry", [hvd, hvd_keras, horovod.keras], ids=lambda m: m.__name__)
def test_fit_with_a_lossless_codec_is_training_on_both_ranks_batches(entry):
    compression = make("none")
    model, alone = compiled(compression, entry=entry), network()
    fit(model)
    both = np.stack([normal((64, 20), rank).reshape(4, 16, 20) for rank in (0, 1)], 1).reshape(
        -1, 20
    )
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    fit(alone, both, both[:, :3], batch_size=32)
    assert_same_weights(model, alone, 1e-6)
    assert compression.stats().steps == 4


@pytest.mark.parametrize("how", [{"run_eagerly": True}, {"steps_per_execution": 3}], ids=str)
def test_ways_to_compile_give_the_same_weights(how):
    compression = make("fp16")
    model, plain = compiled(compression, how=how), compiled(make("fp16"))
    for each in (model, plain):
        fit(each, epochs=2, callbacks=[CompressionCallback()])
    assert_same_weights(model, plain, 1e-4)
    assert compression.stats().steps == 8


def test_jit_compile_true_stops_early():
    with pytest.raises(ValueError, match="jit_compile=False"):
        fit(compiled(make("onebit"), how={"jit_compile": True}))


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no jit_compile='auto'")
def test_a_gpu_does_not_turn_xla_on(monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *kind: [gpu])
        model, plain = compiled(compression := make("onebit")), network()
        plain.compile(keras.optimizers.SGD(0.1), "mse")
    assert plain.jit_compile and not model.jit_compile
    fit(model)
    assert compression.stats().steps == 4


@pytest.mark.parametrize("average", [False, True])
def test_backward_passes_per_step(average):
    compression = make("none")
    model = compiled(compression, backward_passes_per_step=2, average_aggregated_gradients=average)
    fit(model, callbacks=[CompressionCallback(compression)])
    twin = compiled(Compression.none, keras.optimizers.SGD(0.1 if average else 0.2))
    fit(twin, batch_size=32)
    assert_same_weights(model, twin, 1e-6)
    assert compression.stats().steps == 2


@pytest.mark.skipif(not KERAS_3, reason="only Keras 3 accumulates by itself")
def test_gradient_accumulation_steps_of_keras_3_exchange_once():
    compression = make("quantize-8", momentum=0.5)
    model = compiled(compression, keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    fit(model, callbacks=[CompressionCallback()])
    twin = compiled(make("quantize-8", momentum=0.5))
    fit(twin, batch_size=32)
    assert_same_weights(model, twin, 1e-3)
    assert compression.stats().steps == 2


@pytest.mark.skipif(not KERAS_3, reason="only Keras 3 accumulates by itself")
def test_keras_3_keeps_each_ranks_sum_from_one_fit_to_the_next():
    model, twin = (
        compiled(make("none"), keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
        for _ in range(2)
    )
    for part in (slice(16), slice(16, 64)):
        fit(model, X[part], Y[part], callbacks=[CompressionCallback()])
    fit(twin)
    assert_same_weights(model, twin, 1e-6)


@pytest.mark.skipif(not KERAS_3, reason="only Keras 3 accumulates by itself")
def test_keras_3_keeps_the_sum_of_a_variable_that_the_last_pass_does_not_use():
    plain = keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)
    optimizer = hvd_keras.DistributedOptimizer(plain, compression=make("none"))
    variables = [keras.Variable(np.zeros(4, np.float32), name=name) for name in "ab"]
    for turn in range(2):
        optimizer.apply([tf.ones(4), tf.ones(4) if turn == RANK else None], variables)
    np.testing.assert_array_equal([v.numpy() for v in variables], [[-1] * 4, [-0.5] * 4])


def test_wrapping_keeps_the_optimizers_exclusions_and_config():
    plain = keras.optimizers.SGD(0.5, weight_decay=0.25)
    plain.exclude_from_weight_decay(var_names=["bias"])
    model = compiled(make("onebit"), plain)
    weights = model.trainable_weights
    model.optimizer.apply_gradients([(tf.zeros(w.shape), w) for w in weights])
    for got, before, kept in zip(model.get_weights(), network().get_weights(), [0.875, 1] * 2):
        np.testing.assert_allclose(got, kept * before, rtol=1e-6)
    config = model.optimizer.get_config()
    assert config.items() >= plain.get_config().items()
    edited = type(model.optimizer).from_config({**config, "learning_rate": 2.0})
    assert edited.learning_rate.numpy() == 2
    assert edited.compression.get_config() == make("onebit").get_config()


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 * 0.5 ** tf.cast(step, tf.float32)

    def get_config(self):
        return {}


def test_a_schedule_of_the_users_own_is_saved_and_loaded(tmp_path):
    model, file = compiled(make("none"), keras.optimizers.SGD(Halving())), tmp_path / "a.keras"
    fit(model)
    model.save(file)
    loaded = keras.models.load_model(file, custom_objects={"Halving": Halving})
    fit(model), fit(loaded)
    assert_same_weights(loaded, model, 1e-7)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 has no legacy optimizers")
def test_a_legacy_optimizer(tmp_path):
    model = compiled(make("onebit", ef="corrected"), keras.optimizers.legacy.Adam())
    fit(model, callbacks=[CompressionCallback()])
    model.save(tmp_path / "model.h5")
    fit(keras.models.load_model(tmp_path / "model.h5"))


def test_clipping_sees_the_mean():
    model = compiled(make("quantize-4"), keras.optimizers.SGD(1.0, global_clipnorm=0.01))
    fit(model, batch_size=64)
    moved = [(a - b).ravel() for a, b in zip(model.get_weights(), network().get_weights())]
    assert np.linalg.norm(np.concatenate(moved)) == pytest.approx(0.01, rel=0.01)


def test_corrected_feedback_reads_a_schedule():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    compression = make("topk", ef="corrected")
    fit(compiled(compression, keras.optimizers.SGD(schedule)))
    assert compression.state_dict()["tensors"]["dense/kernel"]["unit"] == pytest.approx(0.0125)


def test_a_weight_can_opt_out_of_decay_and_doubling_is_refused():
    model = compiled(hc.OneBit(weight_decay=0.5))
    model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    weights = model.trainable_weights
    model.optimizer.apply_gradients([(tf.zeros(w.shape), w) for w in weights])
    for got, before, kept in zip(model.get_weights(), network().get_weights(), [0.95, 1] * 2):
        np.testing.assert_allclose(got, kept * before, rtol=1e-6)
    with pytest.raises(ValueError, match="applied twice"):
        compiled(hc.OneBit(momentum=0.9), keras.optimizers.SGD(momentum=0.9))


@pytest.mark.parametrize("as_dense", [False, True])
def test_embeddings_and_unused_weights_under_adam(as_dense):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(3)
    layers[-1].add_weight(name="unused", shape=(2,), initializer="ones")
    model = keras.Sequential([keras.Input((20,), dtype="int32"), *layers])
    compiled(make("onebit"), keras.optimizers.Adam(), model, sparse_as_dense=as_dense)
    fit(model, np.int32(abs(2 * X)))


@pytest.fixture
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize("wrapped", ["by compile", "before", "after"])
def test_an_overflow_under_loss_scaling_is_skipped_by_all_ranks(mixed_float16, wrapped):
    compression, model = make("onebit", momentum=0.5), network()
    scaling = keras.mixed_precision.LossScaleOptimizer
    optimizer = keras.optimizers.SGD(0.1)
    optimizer = scaling(optimizer, initial_scale=256) if wrapped == "before" else optimizer
    optimizer = hvd_keras.DistributedOptimizer(optimizer, compression=compression)
    model.compile(scaling(optimizer, initial_scale=256) if wrapped == "after" else optimizer, "mse")
    y = Y.copy()
    y[20] *= 1e9 if RANK == 1 else 1
    fit(model, X, y, callbacks=[CompressionCallback(compression)])
    history = fit(model, epochs=3)
    scale = getattr(model.optimizer, "dynamic_scale" if KERAS_3 else "loss_scale").numpy()
    assert scale == (2**14 if wrapped == "by compile" else 128)
    assert (compression.stats().steps, compression.stats().skipped_steps) == (16, 1)
    assert history["loss"][-1] < 0.7 * history["loss"][0]
    assert model.optimizer.compression is compression


@pytest.mark.parametrize("graph", [False, True])
def test_a_tape_and_an_optimizer_together_reduce_once_or_say_so(graph):
    model, compression = network(), make("onebit")
    optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1), compression=compression)

    def step(clip):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        tape = hvd.DistributedGradientTape(tape, compression=compression)
        means = tape.gradient(loss, model.trainable_weights)
        means = tf.clip_by_global_norm(means, 1)[0] if clip else means
        optimizer.apply_gradients(zip(means, model.trainable_weights))

    step = tf.function(step) if graph else step
    step(False), step(False)
    assert compression.stats().steps == 2
    with pytest.raises(Exception, match="compressed twice"):
        step(True)
    assert_equal_on_all_ranks(model.get_weights())


def test_partial_distributed_optimizer_keeps_local_layers_apart():
    model = network()
    optimizer = horovod.keras.PartialDistributedOptimizer(
        keras.optimizers.SGD(0.1), compression=make("onebit"), local_layers=model.layers[-1:]
    )
    model.compile(optimizer, "mse")
    model.fit(X, Y, verbose=0)
    assert_equal_on_all_ranks(model.get_weights()[:2])
    first, second = hvd.allgather_object(model.get_weights()[2])
    assert (first != second).any()


def test_the_callback_broadcasts_and_logs(tmp_path):
    compression = make("onebit")
    model = compiled(compression, keras.optimizers.Adam(0.01 * (1 + RANK)), network(seed=RANK))
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    history = fit(model, epochs=2, callbacks=[CompressionCallback(compression), log])
    assert sum(history["compression_bytes"]) == compression.stats().wire_bytes
    assert history["compression_ratio"][1] == pytest.approx(compression.stats().ratio, rel=0.05)
    assert 0.5 < history["compression_error"][1] < 0.9
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["compression_bytes"]) for row in rows] == history["compression_bytes"]


def test_the_callback_broadcasts_a_model_that_is_built_by_its_first_batch():
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(3)])
    fit(compiled(make("onebit"), keras.optimizers.Adam(), model), callbacks=[CompressionCallback()])


class Stepper(keras.Model):
    """It has a `train_step` and no `call`."""

    def __init__(self, seed):
        super().__init__()
        self.inner = network(seed)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.inner(data[0]) - data[1]) ** 2)
        weights = self.inner.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


def test_the_callback_broadcasts_a_model_that_has_only_a_train_step():
    model, plain = compiled(make("none"), model=Stepper(RANK)), compiled(make("none"))
    model.fit(X, Y, batch_size=16, shuffle=False, verbose=0, callbacks=[CompressionCallback()])
    fit(plain)
    assert_same_weights(model.inner, plain, 1e-6)


def test_the_callback_broadcasts_a_model_with_a_lookup_table():
    lookup = keras.layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt(np.arange(20))
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([keras.Input((20,), dtype="int64"), lookup, keras.layers.Dense(3)])
    compiled(make("onebit"), keras.optimizers.SGD(0.0), model)
    first = hvd.broadcast_object(model.layers[-1].get_weights()[0])
    model.fit(np.int64(abs(4 * X)), Y, verbose=0, callbacks=[CompressionCallback()])
    assert_same_bits(model.layers[-1].get_weights()[0], first)


def test_the_callback_leaves_local_weights_alone():
    model = network(seed=RANK)
    optimizer = horovod.keras.PartialDistributedOptimizer(
        keras.optimizers.Adam(0.0), compression=make("onebit"), local_layers=model.layers[-1:]
    )
    model.compile(optimizer, "mse")
    model.fit(X, Y, verbose=0, callbacks=[CompressionCallback()])
    wanted = network(0).get_weights()[:2] + network(RANK).get_weights()[2:]
    for got, weight in zip(model.get_weights(), wanted):
        assert_same_bits(got, weight)


def test_the_callback_raises_if_nothing_is_reduced():
    model = network()
    model.compile("sgd", "mse")
    for callback in (CompressionCallback(make("onebit")), CompressionCallback()):
        with pytest.raises((RuntimeError, ValueError), match="each rank would train alone"):
            fit(model, callbacks=[callback])


@pytest.mark.parametrize("loader", ["keras", "horovod"])
# Keras 3 cannot train any model that it has loaded from HDF5 with its optimizer.
@pytest.mark.parametrize("suffix", ["keras"] if KERAS_3 else ["keras", "h5"])
def test_a_saved_model_resumes_distributed_and_compressed(loader, suffix, tmp_path):
    state, file = tmp_path / "state-{epoch}.hvdc", str(tmp_path / f"model.{suffix}")
    straight = compiled(make("onebit"), keras.optimizers.Adam(0.01))
    straight.compile(straight.optimizer, keras.losses.MeanSquaredError())
    fit(straight, callbacks=[CompressionCallback(path=state)])
    straight.save(file)
    fit(straight)
    if loader == "keras":
        loaded = keras.models.load_model(file)
    else:
        loaded = hvd_keras.load_model(file, compression=make("onebit"))
    history = fit(loaded, initial_epoch=1, epochs=2, callbacks=[CompressionCallback(path=state)])
    assert history["compression_ratio"][0] > 10
    assert_same_weights(loaded, straight)


def test_a_saved_model_of_format_1_opens_whole():
    name = "keras3" if KERAS_3 else "keras2"
    model = keras.models.load_model(FIXTURES / f"{name}-1.keras")
    assert_same_bits(model.get_weights()[0], np.load(FIXTURES / f"{name}-1.npy"))
    compression = model.optimizer.compression
    assert compression.get_config().items() >= {"compressor": "topk", "k": 0.05, "seed": 3}.items()
    assert model.optimizer.iterations.numpy() == 4
    fit(model)
    assert compression.stats().steps == 2  # It was saved with two backward passes a step.


# Beside tf-keras, the callbacks of `horovod.keras` are those of another Keras.
each_entry = pytest.mark.parametrize(
    "entry",
    [hvd_keras] + [horovod.keras] * ("TF_USE_LEGACY_KERAS" not in os.environ),
    ids=lambda module: module.__name__,
)


def horovods_callbacks(entry=hvd_keras):
    own = entry.callbacks
    return [
        own.BroadcastGlobalVariablesCallback(1),
        own.MetricAverageCallback(),
        own.LearningRateWarmupCallback(0.2, warmup_epochs=1, verbose=1),
        own.LearningRateScheduleCallback(0.2, 0.1, start_epoch=1),
    ]


def test_horovods_usual_callbacks_work():
    model, rates = compiled(make("onebit"), keras.optimizers.Adam(0.2), network(RANK)), []
    note = keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: rates.append(float(model.optimizer.learning_rate.numpy()))
    )
    history = fit(model, epochs=3, callbacks=[*horovods_callbacks(), note])
    np.testing.assert_allclose(rates, [0.125, 0.15, 0.175, *[0.2] * 5, *[0.02] * 4], rtol=1e-6)
    assert_equal_on_all_ranks([np.float32(history["loss"])])
    np.testing.assert_allclose(history["lr"], [0.2, 0.2, 0.02], rtol=1e-6)


def test_horovods_momentum_correction_keeps_the_rate_out_of_the_velocity():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = keras.optimizers.SGD(0.2, momentum=0.5)
    optimizer = hvd_keras.DistributedOptimizer(optimizer, compression=make("none"))
    model.compile(optimizer, lambda y, output: output)  # Every gradient is 1.
    ones = np.ones((64, 1), np.float32)
    fit(model, ones, ones, epochs=3, callbacks=horovods_callbacks())
    rates = np.array([0.125, 0.15, 0.175, *[0.2] * 5, *[0.02] * 4])
    velocities = 2 - 0.5 ** np.arange(12)
    assert model.get_weights()[0].item() == pytest.approx(-rates @ velocities, rel=1e-5)


@each_entry
def test_horovods_broadcast_leaves_local_variables_and_takes_the_root_given(entry):
    model = compiled(make("none"), keras.optimizers.SGD(0.0), network(RANK))
    local = model.weights[1] if entry is hvd_keras else model.weights[1:2]
    callback = entry.callbacks.BroadcastGlobalVariablesCallback(1, local_variables=local)
    callback.register_local_var(model.weights[0])
    model.fit(X, Y, verbose=0, callbacks=[callback])
    for got, wanted in zip(model.get_weights(), network(RANK).get_weights()[:2]):
        assert_same_bits(got, wanted)
    assert_same_bits(model.get_weights()[2], network(1).get_weights()[2])


@each_entry
def test_horovods_best_model_checkpoint_saves_the_best_epoch(entry, tmp_path):
    callback = entry.callbacks.BestModelCheckpoint("loss", mode="max")
    callback.filepath = str(tmp_path / "{epoch}.keras")
    fit(compiled(make("onebit")), epochs=3, callbacks=[callback])
    assert [file.name for file in tmp_path.iterdir()] == ["1.keras"]


def test_sync_batch_normalization_trains_as_on_both_ranks_batches(tmp_path):
    def normalised(layer):
        return keras.Sequential([keras.Input((20,)), network(), layer])

    model = compiled(make("none"), model=normalised(hvd.SyncBatchNormalization(momentum=0.5)))
    fit(model, batch_size=64, epochs=2)
    alone, both = (
        normalised(keras.layers.BatchNormalization(momentum=0.5)),
        hvd.allgather(X).numpy(),
    )
    alone.compile(keras.optimizers.SGD(0.1), "mse")
    fit(alone, both, both[:, :3], batch_size=128, epochs=2)
    assert_same_weights(model, alone, 1e-5)
    if KERAS_3:
        model.save(tmp_path / "model.keras")
        assert_same_weights(keras.models.load_model(tmp_path / "model.keras"), model)


def test_an_elastic_state_takes_a_plain_optimizer_and_a_model_with_dropout():
    model = keras.Sequential([keras.Input((20,)), network(RANK), keras.layers.Dropout(0.1)])
    (optimizer := keras.optimizers.Adam()).build(weights := model.trainable_weights)
    state = hvd.elastic.TensorFlowKerasState(model, optimizer, compression=make("onebit"), batch=0)
    state.sync(), state.commit()
    optimizer.apply_gradients([(tf.ones(weight.shape), weight) for weight in weights])
    state.restore()
    assert_same_weights(model, network(0))
    assert optimizer.iterations.numpy() == 0


@pytest.mark.skipif(not KERAS_3, reason="Horovod's own Compression reduces on Keras 2")
def test_the_mended_broadcast_does_not_hide_that_ranks_train_alone():
    with pytest.raises(RuntimeError, match="each rank trains alone"):
        fit(compiled(hvd.Compression.none), callbacks=horovods_callbacks()[:1])


@pytest.mark.parametrize(
    ("kind", "name"), [("Optimizer", "_use_weight_decay"), ("RMSprop", "_momentums")]
)
def test_a_keras_that_has_changed_is_named(kind, name, monkeypatch):
    package = sys.modules[type(keras.optimizers.SGD()).__module__.partition(".")[0]]
    base = getattr(package.optimizers, kind)
    if name == "_momentums":
        monkeypatch.setattr(base, "build", lambda self, variables: None)
    else:
        monkeypatch.delattr(next(owner for owner in base.__mro__ if name in vars(owner)), name)
    with pytest.raises(RuntimeError, match=f"know {package.__name__} .*{kind} lacks {name}"):
        prepare.__wrapped__(package)
