"""Starts on 3 ranks from a file. One leaves, a new one joins, and that is killed within a step.

The third worker's host has another name, so the exchange goes from two levels to flat and back.
"""

import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import hvd_compress
from hvd_compress.exchange import Work
from tests.model import pending
from tests.support import assert_same_bits, make, normal, relative_error

framework, hosts = sys.argv[1], Path(sys.argv[2])
SHAPE = (60, 90)
# Sharded at every size, so that there are second residuals to move.
compression = make("onebit", exchange="sharded", bucket_bytes=8192)
counters = {"compression": compression, "sizes": [], "owed": np.zeros(SHAPE)}

if framework == "torch":
    import horovod.torch as hvd
    import torch

    hvd.init()
    model = torch.nn.Linear(*SHAPE[::-1], bias=False)
    torch.nn.init.zeros_(model.weight)
    plain = torch.optim.SGD(model.parameters(), 1)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), compression)
    state = hvd.elastic.TorchState(model, optimizer, **counters)

    def step(gradient):
        optimizer.zero_grad()
        model.weight.backward(torch.from_numpy(gradient))
        optimizer.step()

    def weight():
        return model.weight.detach().numpy()

else:
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    layer = tf.keras.layers.Dense(SHAPE[1], use_bias=False, kernel_initializer="zeros")
    model = tf.keras.Sequential([tf.keras.Input(SHAPE[:1]), layer])
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), compression=compression)
    optimizer.build(model.trainable_weights)
    state = hvd.elastic.TensorFlowKerasState(model, optimizer, **counters)

    @tf.function
    def step(gradient):
        optimizer.apply_gradients([(gradient, layer.kernel)])

    def weight():
        return layer.kernel.numpy()


hvd_compress.load(compression, hosts.with_name("state"))  # A worker that joins passes this too.


def unaccounted():
    """What was fed in, less what has been applied and what is pending."""
    (key,) = (own := compression.state_dict())["tensors"]
    assert own["tensors"][key]["step"] == len(state.sizes)
    for theirs in hvd.allgather_object(weight()):
        assert_same_bits(theirs, weight())
    return state.owed + weight() - sum(hvd.allgather_object(pending(own, key)))


def die_after_sending():
    Work.wait = lambda *args: os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    assert not [thread for thread in threading.enumerate() if "hvd_compress" in thread.name]
    lost = None
    while not re.fullmatch("3+2+333222", story := "".join(map(str, state.sizes))):
        if story.endswith("2333") and hvd.rank() == 2:
            die_after_sending()
        gradients = [normal(SHAPE, len(state.sizes), rank) for rank in range(hvd.size())]
        step(gradients[hvd.rank()])
        assert ("two levels" in str(compression.stats())) == (hvd.size() == 3)
        state.owed = state.owed + np.mean(gradients, 0)
        state.sizes = [*state.sizes, hvd.size()]
        if hvd.size() == 2 and "23" in story:  # The dead worker's residual is gone, once.
            lost = unaccounted() if lost is None else lost
            assert 0.1 < lost.std() < 1 and relative_error(unaccounted(), lost) < 1e-3
        else:
            assert abs(unaccounted()).max() < 1e-3
        if hvd.rank() == 0 and re.fullmatch("33|3+22", story):
            hosts.write_text("localhost:2\n" + "127.0.0.1:1\n" * (hvd.size() == 2))
        time.sleep(0.1)
        state.commit()


train(state)
print("trained to the end")
