"""Gradient tapes."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_compress as hc
from hvd_compress.tensorflow import Compression
from hvd_compress.tensorflow.exchange import GradientExchange
from tests.support import make

from .routes_tensorflow import keras
from .world import RANK, assert_equal_on_all_ranks, hvd

both_modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])


def gradients(compression, loss, sources, **options):
    with tf.GradientTape() as tape:
        value = loss()
    tape = hvd.DistributedGradientTape(tape, compression=compression, **options)
    return tape.gradient(value, sources)


def test_keys_are_unique_and_equal_although_ranks_have_made_other_layers():
    def keys(spare_layers):
        for _ in range(spare_layers):
            keras.layers.Dense(1)
        layers = [keras.layers.Dense(4), keras.layers.Dense(4), keras.layers.Dense(2, name="head")]
        model, compression = keras.Sequential([keras.Input((3,)), *layers]), make("onebit")
        gradients(compression, lambda: model(tf.ones((1, 3))), model.trainable_weights)
        return sorted(compression.state_dict()["tensors"])

    wanted = [f"{layer}/{w}" for layer in ("dense", "dense_1", "head") for w in ("bias", "kernel")]
    assert keys(RANK) == keys(3) == wanted


@both_modes
def test_variables_of_one_name_and_watched_tensors_stay_apart(mode):
    a, b, compression = tf.Variable([1.0]), tf.Variable([1.0, 1.0]), make("fp16")

    @mode
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = (RANK + 1) * (a[0] + 2 * tf.reduce_sum(b) + 4 * x)
        tape = hvd.DistributedGradientTape(tape, compression=compression)
        return tape.gradient(loss, {"a": a, "rest": [b, x, a]})

    for _ in range(3):
        got = tf.nest.map_structure(lambda g: g.numpy().tolist(), step(tf.constant(0.0)))
        assert got == {"a": [1.5], "rest": [[3, 3], 6, [1.5]]}
    assert len(compression.state_dict()["tensors"]) == 3


@both_modes
def test_none_stays_none_unless_another_rank_has_a_gradient(mode):
    weights, compression = [tf.Variable([1.0], name=name) for name in "abc"], make("onebit-plain")
    step = mode(lambda: gradients(compression, lambda: 2 * weights[RANK], weights))
    for _ in range(2):
        a, b, unused = step()
        assert (a.numpy(), b.numpy(), unused) == (1, 1, None)


@both_modes
@pytest.mark.parametrize("scaled", [True, False])
def test_local_variables_are_not_reduced(mode, scaled):
    shared, local = (keras.layers.Dense(1, use_bias=False) for _ in range(2))
    compression, x = make("fp16"), tf.constant([[2.0 + 2 * RANK]])
    shared(x), local(x)

    @mode
    def step():
        with tf.GradientTape() as tape:
            loss = shared(x) + local(x)
        tape = hvd.PartialDistributedGradientTape(
            tape, compression=compression, local_layers=local, scale_local_gradients=scaled
        )
        return tape.gradient(loss, shared.trainable_weights + local.trainable_weights)

    assert [g.numpy().item() for g in step()] == [3, (2 + 2 * RANK) / (2 if scaled else 1)]


@both_modes
@pytest.mark.parametrize("as_dense", [False, True])
def test_indexed_slices_sum_repeats_and_show_a_bypass(mode, as_dense):
    table, compression = tf.Variable(tf.ones((6, 4)), name="table"), make("topk", k=24)
    rows = [[1, 1, 2], [2, 4]][RANK]
    step = mode(
        lambda: gradients(
            compression, lambda: tf.gather(table, rows), table, sparse_as_dense=as_dense
        )
    )
    mean = step()
    assert isinstance(mean, tf.IndexedSlices) != as_dense
    assert tf.convert_to_tensor(mean).numpy()[:, 0].tolist() == [0, 1, 1, 0, 0.5, 0]
    assert ("bypassed" in compression.stats().tensors["table"].method) != as_dense


@pytest.mark.parametrize(
    ("name", "options", "method", "cause"),
    [
        ("onebit", {}, "quantize(bits=2, rotate=True), rows", None),
        ("onebit", {"warmup_steps": 9}, "exact: warm-up", None),
        ("onebit", {"exclude": "table"}, "exact: excluded", "match `exclude`"),
        ("topk", {}, "sparse, bypassed", "are sparse"),
    ],
)
def test_rows_are_coded_unless_they_must_not_be_and_then_rank_0_warns(
    name, options, method, cause, recwarn
):
    table, compression = tf.Variable(tf.ones((200, 64)), name="table"), make(name, **options)
    for _ in range(3):
        mean = gradients(compression, lambda: tf.gather(table, range(RANK, 100)), table)
    assert sorted(mean.indices.numpy()) == list(range(100))
    assert compression.stats().tensors["table"].method == method
    assert (np.unique(mean.values).tolist() == [0.5, 1]) != ("rows" in method)
    warned = [str(w.message) for w in recwarn if "saves far less" in str(w.message)]
    assert [cause in text for text in warned] == [True] * bool(cause and RANK == 0)


@both_modes
def test_means_that_the_user_keeps_are_never_overwritten(mode):
    weight, compression = tf.Variable(tf.zeros(5000)), make("fp16")
    step = mode(lambda x: gradients(compression, lambda: weight * x, weight))
    kept = [step(tf.constant(float(number))) for number in range(6)]
    assert [mean.numpy().mean() for mean in kept] == list(range(6))


def test_two_tapes_and_the_users_own_collectives_in_one_graph():
    a, b = (tf.Variable(tf.zeros(3000), name=name) for name in "ab")
    compression = make("onebit", exchange="sharded", bucket_bytes=4096)

    @tf.function
    def step(x):
        first = gradients(compression, lambda: a * x, a)
        total = hvd.allreduce(x, op=hvd.Sum)
        return first, total, gradients(compression, lambda: b * x, b), hvd.allgather(x[None])

    for _ in range(5):
        first, total, second, gathered = step(tf.constant(1.0 + RANK))
        assert (total.numpy(), gathered.numpy().tolist()) == (3, [1, 2])
        assert_equal_on_all_ranks([first, second])
    assert np.mean([first, second]) == pytest.approx(1.5, abs=0.1)


@both_modes
def test_a_penalty_on_the_mean_gradient_is_differentiated(mode):
    weight, compression = tf.Variable([2.0]), make("fp16")

    @mode
    def step():
        with tf.GradientTape() as outer:
            penalty = gradients(compression, lambda: (1 + RANK) * weight**2, weight) ** 2
        return outer.gradient(penalty, weight)

    # The mean gradient is 3 w, and each rank's own has the slope 2 (1 + rank).
    assert step().numpy() == 24 * (1 + RANK)


def test_xla_is_refused_with_the_way_out():
    weight, compression = tf.Variable([1.0]), make("onebit")
    step = tf.function(lambda: gradients(compression, lambda: weight * 2, weight), jit_compile=True)
    with pytest.raises(ValueError, match="jit_compile=False"):
        step()


def test_corrected_feedback_needs_an_optimizer():
    with pytest.raises(ValueError, match="needs a learning rate"):
        hvd.DistributedGradientTape(tf.GradientTape(), compression=hc.OneBit(ef="corrected"))


def test_local_steps_are_refused_by_name():
    with pytest.raises(ValueError, match=r"local_steps is for PyTorch.*TensorFlow does not"):
        hvd.DistributedGradientTape(tf.GradientTape(), compression=hc.OneBit(local_steps=3))
    with pytest.raises(ValueError, match=r"local_steps is for PyTorch.*Keras does not"):
        hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), compression=hc.OneBit(local_steps=3))


def test_the_compression_class_replaces_horovods():
    assert issubclass(Compression, hvd.Compression)
    weight = tf.Variable([1.0])
    for compression in (
        hvd.Compression.none,
        Compression.none,
        Compression.fp16,
        Compression.bf16,
        Compression.onebit(ef=True),
    ):
        assert gradients(compression, lambda: weight * (1 + RANK), [weight])[0].numpy() == 1.5
    assert hvd.allreduce(tf.constant(1.0 + RANK), compression=Compression.fp16).numpy() == 1.5
    with pytest.raises(TypeError, match=r"works through hvd\.DistributedOptimizer"):
        hvd.allreduce(tf.ones(8), compression=hc.OneBit())


def test_an_optimizer_of_tensorflow_1():
    weight = tf.Variable([0.0])
    plain = tf.compat.v1.train.GradientDescentOptimizer(1)
    optimizer = hvd.DistributedOptimizer(plain, compression=make("onebit-plain"))
    optimizer.minimize(lambda: weight * [1, -3][RANK], var_list=[weight])
    assert weight.numpy() == 1


def test_join_with_steps_left_stops():
    """In TensorFlow only a process's first `hvd.join()` does anything."""
    weight, compression = tf.Variable(tf.zeros(3000)), make("onebit", exchange="sharded")
    step = tf.function(lambda: gradients(compression, lambda: weight * 2, weight))
    for _ in range(3):
        step()
    if RANK == 0:
        with pytest.raises(Exception, match="same number of steps"):
            step()
    hvd.join()


def test_one_thread_sends_a_gradient_before_it_computes_the_next(monkeypatch):
    """That of the middle weight is also noted, so putting it off would make a cycle."""
    weights = [tf.Variable(tf.fill((64, 64), (RANK + 1) / 64)) for _ in range(3)]

    def run(threads):
        monkeypatch.setattr(
            tf.config.threading, "get_inter_op_parallelism_threads", lambda: threads
        )
        compression, local = make("onebit", bucket_bytes=4 * 64 * 64), []
        exchange = GradientExchange(compression, hvd.global_process_set, hvd.Average, False)

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.ones((1, 64)) @ weights[0] @ weights[1] @ weights[2])
            local[:] = tape.gradient(loss, weights)
            tf.numpy_function(lambda gradient: None, [local[1]], [])
            return exchange.reduce(local, weights)

        return np.array(step()), [len(gradient.op.control_inputs) for gradient in local]

    (means, waits), (unordered, no_waits) = run(1), run(2)
    assert (waits, no_waits) == ([1, 0, 0], [0, 0, 0])
    assert means.any() and np.array_equal(means, unordered)
