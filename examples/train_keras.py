"""Keras's fit: horovodrun -np 2 python examples/train_keras.py"""

import arguments
import horovod.tensorflow.keras as hvd
import image_data
from tensorflow import keras

from hvd_compress import OneBit
from hvd_compress.keras import CompressionCallback


def main() -> None:
    args = arguments.parse(__doc__)
    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    train, test = image_data.load(args.data)
    images, labels = image_data.shard(train, hvd.rank(), hvd.size())
    hidden = keras.layers.Dense(512, "relu"), keras.layers.Dense(2048, "relu")
    model = keras.Sequential([keras.Input(images.shape[1:]), *hidden, keras.layers.Dense(10)])

    compression = args.compression or OneBit(ef=True)
    model.compile(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.05, momentum=0.9), compression=compression),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(
        images,
        labels,
        epochs=args.epochs,
        callbacks=[CompressionCallback(compression)],
        verbose=2 if hvd.rank() == 0 else 0,
    )

    if hvd.rank() == 0:
        arguments.report((model(test[0]).numpy().argmax(1) == test[1]).mean(), compression)


if __name__ == "__main__":
    main()
