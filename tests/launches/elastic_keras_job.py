"""A `fit` that has thawed a layer on one worker goes on when a second joins, and when that dies."""

import os
import signal
import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import numpy as np
from horovod.tensorflow import allgather_object
from tensorflow import keras

from hvd_compress.keras import CompressionCallback
from tests.support import assert_same_bits, make, normal

hosts, compression = Path(sys.argv[1]), make("onebit")
hvd.init()
layers = keras.layers.Dense(32), keras.layers.Dropout(0.1), keras.layers.Dense(32)
model, x = keras.Sequential([keras.Input((32,)), *layers]), normal((32, 32), hvd.rank())
for layers[0].trainable in (False, True):
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(), compression=compression), "mse")
    if (
        hvd.size() == 1 and not layers[0].trainable
    ):  # So the workers meet the layers in other orders.
        model.fit(x, x, verbose=0)
state = hvd.elastic.KerasState(model, epoch=0, sizes="")


def end_epoch(epoch, logs):
    for theirs in allgather_object(own := np.vstack(model.get_weights())):
        assert_same_bits(theirs, own)
    steps = [tensor["step"] for tensor in compression.state_dict()["tensors"].values()]
    assert steps == [epoch + 2] * 4
    if state.sizes.endswith("22") and hvd.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if epoch == 1:
        hosts.write_text("localhost:1\n127.0.0.1:1\n")
    time.sleep(0.2)
    state.epoch, state.sizes = epoch + 1, state.sizes + str(hvd.size())
    model.stop_training = state.sizes.endswith("211")


@hvd.elastic.run
def train(state):
    callbacks = [
        CompressionCallback(path=hosts.with_name("state-{epoch}")),
        keras.callbacks.LambdaCallback(on_epoch_end=end_epoch),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=9),
    ]
    model.fit(x, x, initial_epoch=state.epoch, epochs=999, callbacks=callbacks, verbose=0)


train(state)
assert hosts.with_name(f"state-{state.epoch}").exists()
print("trained to the end")
