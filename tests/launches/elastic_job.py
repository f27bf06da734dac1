"""Grows from 2 ranks to 3, and goes back to 2 when the new worker is killed within a step.

The new worker's host has another name, so the exchange goes from flat to two levels and back.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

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
    while state.sizes[-4:] != [3, 2, 2, 2]:
        if state.sizes[-3:] == [3, 3, 3] and hvd.rank() == 2:
            die_after_sending()
        gradients = [normal(SHAPE, len(state.sizes), rank) for rank in range(hvd.size())]
        step(gradients[hvd.rank()])
        assert ("two levels" in str(compression.stats())) == (hvd.size() == 3)
        state.owed = state.owed + np.mean(gradients, 0)
        state.sizes = [*state.sizes, hvd.size()]
        if hvd.size() == 2 and 3 in state.sizes:  # The dead worker's residual is gone, once.
            lost = unaccounted() if lost is None else lost
            assert 0.1 < lost.std() < 1 and relative_error(unaccounted(), lost) < 1e-3
        else:
            assert abs(unaccounted()).max() < 1e-3
        if len(state.sizes) == 3 and hvd.rank() == 0:
            hosts.write_text("localhost:2\n127.0.0.1:1\n")
        time.sleep(0.1)
        state.commit()


train(state)
print(f"ended after {state.sizes.count(3)} steps on 3 ranks")
