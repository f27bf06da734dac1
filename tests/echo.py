"""A model behind the least front end, with no launch: the peer is an echo of this rank."""

import numpy as np
import torch

from hvd_compress.torch.loops.loop import Loop, describe
from hvd_compress.transport.group import Solo
from tests.support import make, normal


class Echo(Solo):
    size = 2

    def start(self, collective):
        return np.tile(collective.data, 2)


class Model:
    """Two weights, which are exchanged when a backward pass has ended."""

    def __init__(self, compression=None, given=lambda weights: []):
        self.compression = compression or make("onebit")
        self.weights = [torch.zeros(2048, requires_grad=True) for _ in range(2)]
        self.given = given(self.weights)
        self.loop = Loop(self.compression, self.given, warn=False)
        specs = [describe(self.compression._runtime, n, n, w) for n, w in zip("ab", self.weights)]
        self.loop.connect(self.weights, specs, Echo(), None)
        self.batches = 0

    def loss(self, gain=1):
        self.batches += 1
        return gain * sum(w @ torch.tensor(normal(2048, self.batches)) for w in self.weights)

    def backward(self, gain=1):
        self.loss(gain).backward()
        work = self.loop.start(self.loop.context([]))
        work.add([0, 1], [weight.grad for weight in self.weights])
        self.loop.wait(work)
        self.loop.deliver(work, finite=True)

    def zero_grad(self, keep_tensors=False):
        for weight in self.weights:
            weight.grad = weight.grad.zero_() if keep_tensors else None

    def train(self, *optimizers, steps=1):
        for _ in range(steps):
            self.backward()
            for optimizer in optimizers:
                optimizer.step()
            self.zero_grad()

    def state(self, name="a"):
        return self.compression.state_dict()["tensors"][name]

    @property
    def undecided(self):
        return bool(self.compression._runtime.open_work)
