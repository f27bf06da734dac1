"""Routes give gradients of a test's choosing to a front end, and give back the means.

`step` takes arrays by name, None for an unused weight, and makes them ready in their order.
"""

import functools
import os
import tempfile
import warnings

import horovod.torch as hvd
import numpy as np
import torch
import torch.distributed as dist

from hvd_compress.cli.hosts import DEVICE
from hvd_compress.torch import ddp_hook

hvd.init()
torch.set_num_threads(1)


@functools.cache
def start_distributed():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if hvd.local_size() == hvd.size() else DEVICE
    folder = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else "")
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=hvd.rank(), world_size=hvd.size()
    )


class Weights(torch.nn.Module):
    def __init__(self, shapes, dtype="float32"):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.zeros(shape, dtype=getattr(torch, dtype))))

    def forward(self, gradients):
        used = [
            (getattr(self, name), g) for name, g in reversed(gradients.items()) if g is not None
        ]
        return sum((w * torch.tensor(np.asarray(g)).to(w)).sum() for w, g in used)


class Optimizer:
    def __init__(self, compression, shapes, dtype="float32", **options):
        self.weights, self.dtype = Weights(shapes, dtype), getattr(torch, dtype)
        self.model, self.optimizer = self.wrap(
            compression, torch.optim.SGD(self.weights.parameters(), 1.0), options
        )

    def wrap(self, compression, plain, options):
        named = self.weights.named_parameters()
        return self.weights, hvd.DistributedOptimizer(plain, named, compression, **options)

    def set_weights(self, weights=None):
        for name, weight in self.weights.named_parameters():
            weight.data.copy_(torch.tensor(weights[name] if weights else 0))

    def step(self, gradients, weights=None, rate=1.0):
        self.set_weights(weights)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        self.model(gradients).backward()
        self.optimizer.step()
        means = {name: weight.grad for name, weight in self.weights.named_parameters()}
        assert {mean.dtype for mean in means.values()} == {self.dtype}
        return {name: mean.float().numpy().copy() for name, mean in means.items()}


class DeviceBackEnd(Optimizer):
    def step(self, *args, **kwargs):
        os.environ["HVD_COMPRESS_BACKEND"] = "torch"
        try:
            return super().step(*args, **kwargs)
        finally:
            del os.environ["HVD_COMPRESS_BACKEND"]


class Ddp(Optimizer):
    def wrap(self, compression, plain, options):
        start_distributed()
        with warnings.catch_warnings(record=True):
            model = torch.nn.parallel.DistributedDataParallel(
                self.weights, bucket_cap_mb=0.01, find_unused_parameters=True
            )
        model.register_comm_hook(*ddp_hook(compression, model, plain))
        return model, plain


ROUTES = {"torch": Optimizer, "device": DeviceBackEnd, "ddp": Ddp}
