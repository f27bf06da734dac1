"""TensorFlow's routes, with the interface that routes_torch.py describes."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

hvd.init()
keras = tf.keras
KERAS_3 = hasattr(keras, "ops")


class Recorder(keras.optimizers.SGD):
    """Leaves the gradient in the weight."""

    def update_step(self, gradient, variable, *rate):
        variable.assign(tf.convert_to_tensor(gradient))


class Tape:
    graph = False

    def __init__(self, compression, shapes, dtype="float32", **options):
        variable = keras.Variable if KERAS_3 and self.graph else tf.Variable
        self.weights = {
            name: variable(tf.zeros(shape, dtype), name=name, dtype=dtype)
            for name, shape in shapes.items()
        }
        self.options, self.dtype = {"compression": compression, **options}, dtype
        self.run = tf.function(self.means, autograph=False) if self.graph else self.means

    def loss(self, gradients):
        return sum(tf.reduce_sum(self.weights[name] * g) for name, g in gradients.items())

    def means(self, gradients):
        with tf.GradientTape() as tape:
            loss = self.loss(gradients)
        tape = hvd.DistributedGradientTape(tape, **self.options)
        return dict(zip(self.weights, tape.gradient(loss, list(self.weights.values()))))

    def set_weights(self, weights=None):
        for name, weight in self.weights.items():
            weight.assign(tf.cast(weights[name] if weights else np.zeros(weight.shape), self.dtype))

    def step(self, gradients, weights=None, rate=1.0):
        self.set_weights(weights)
        given = {}
        for name, weight in self.weights.items():
            zeros = np.zeros(weight.shape, np.float32)
            if gradients[name] is not None or self.graph:
                g = zeros if gradients[name] is None else np.float32(gradients[name])
                given[name] = tf.cast(g, self.dtype)
        means = self.run(given)
        assert {mean.dtype.name for mean in means.values()} == {self.dtype}
        return {name: np.asarray(tf.cast(means[name], tf.float32)) for name in self.weights}


class GraphTape(Tape):
    graph = True


class Optimizer(Tape):
    def __init__(self, compression, shapes, dtype="float32", **options):
        super().__init__(compression, shapes, dtype, **options)
        self.optimizer = hvd.DistributedOptimizer(Recorder(1.0), **self.options)

    def means(self, gradients):
        with tf.GradientTape() as tape:
            loss = self.loss(gradients)
        weights = list(self.weights.values())
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {name: tf.convert_to_tensor(weight) for name, weight in self.weights.items()}

    def step(self, gradients, weights=None, rate=1.0):
        self.optimizer.learning_rate.assign(rate)
        return super().step(gradients, weights)


class GraphOptimizer(Optimizer):
    graph = True


ROUTES = {"tape": Tape, "graph-tape": GraphTape, "keras": Optimizer, "graph-keras": GraphOptimizer}
