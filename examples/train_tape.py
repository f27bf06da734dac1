"""A TensorFlow loop with a tape: horovodrun -np 2 python examples/train_tape.py"""

import arguments
import horovod.tensorflow as hvd
import image_data
import tensorflow as tf
from tensorflow import keras

from hvd_compress import OneBit


def main() -> None:
    args = arguments.parse(__doc__)
    hvd.init()
    keras.utils.set_random_seed(0)
    train, test = image_data.load(args.data)
    images, labels = image_data.shard(train, hvd.rank(), hvd.size())
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(labels)).batch(32)
    hidden = keras.layers.Dense(512, "relu"), keras.layers.Dense(2048, "relu")
    model = keras.Sequential([keras.Input(images.shape[1:]), *hidden, keras.layers.Dense(10)])
    model.set_weights(hvd.broadcast_object(model.get_weights()))
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    compression = args.compression or OneBit(ef=True)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        tape = hvd.DistributedGradientTape(tape, compression=compression)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))
        return loss

    for epoch in range(args.epochs):
        for batch in batches:
            loss = step(*batch)
        if hvd.rank() == 0:
            print(f"Epoch {epoch + 1} of {args.epochs}: loss {loss:.3f}", flush=True)

    if hvd.rank() == 0:
        arguments.report((model(test[0]).numpy().argmax(1) == test[1]).mean(), compression)


if __name__ == "__main__":
    main()
