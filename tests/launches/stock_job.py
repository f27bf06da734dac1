"""A script that knows nothing of compression. With `compare`, it then makes that choice itself."""

import os
import sys

import numpy as np

front_end, *options = sys.argv[1:]
x = np.random.default_rng(int(os.environ.get("HOROVOD_RANK", 0))).random((8, 128), np.float32)


def in_torch(make=dict):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(128, 128)
    optimizer = torch.optim.AdamW(model.parameters())
    if front_end == "torch":
        import horovod.torch as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **make())
    elif front_end in ("ddp", "fsdp"):
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        model = (fully_shard if front_end == "fsdp" else torch.nn.parallel.DistributedDataParallel)(
            model
        )
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.from_numpy(x)).square().mean().backward()
        optimizer.step()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return [weight.detach() for weight in model.parameters()]


def in_keras(make=dict):
    import horovod.tensorflow.keras as hvd
    import tensorflow as tf
    from horovod.tensorflow import DistributedGradientTape, SyncBatchNormalization, allgather

    hvd.init()
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers.Dense(128), SyncBatchNormalization()
    model = tf.keras.Sequential([tf.keras.Input((128,)), *layers])
    model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), **make()), "mse")
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(x, x, 2, shuffle=False, verbose=0, callbacks=callbacks)

    how = make()

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        tape = DistributedGradientTape(tape, **how)
        layers[0].kernel.assign_sub(tape.gradient(loss, [layers[0].kernel])[0])

    step(), step()
    assert np.array_equal(*allgather(layers[0].kernel[None]))
    return model.get_weights()


train = in_keras if front_end == "keras" else in_torch
weights = train()
if "compare" in options:
    from hvd_compress import OneBit

    assert all(map(np.array_equal, weights, train(lambda: {"compression": OneBit(threads=1)})))
