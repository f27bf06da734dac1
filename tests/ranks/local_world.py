"""The front ends of cases_local.py, on hosts, and the same training written out by hand."""

import copy
import os
import socket

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hvd_compress.torch import attach

if "CASES_FRAMEWORK" in os.environ:
    from .routes_torch import hvd, start_distributed

    start_distributed()

from . import fsdp_world
from .fsdp_world import RANK, SIZE, Network, everyones, loss

HOSTS = [int(name.removeprefix("host")) for name in everyones(socket.gethostname())]
HOST = HOSTS[RANK]


def adam(weights):
    return torch.optim.Adam(weights, 0.01)


def ddp(compression, network, make_optimizer):
    model = DistributedDataParallel(network, find_unused_parameters=True, bucket_cap_mb=0.02)
    attach(compression, model)
    return model, make_optimizer(model.parameters())


def fsdp(compression, network, make_optimizer, replicas=2):
    model = fsdp_world.shard(network, fsdp_world.mesh(replicas))
    attach(compression, model)
    return model, make_optimizer(model.parameters())


def replicas(compression, network, make_optimizer):
    """Each host holds two replicas of the sharded model."""
    return fsdp(compression, network, make_optimizer, SIZE)


def horovod(compression, network, make_optimizer, **options):
    plain, named = make_optimizer(network.parameters()), network.named_parameters()
    return network, hvd.DistributedOptimizer(plain, named, compression, **options)


FRONT_ENDS = [horovod] if "CASES_FRAMEWORK" in os.environ else [fsdp, replicas]
FRONT_ENDS += [ddp] * hasattr(dist.Reducer, "_update_process_group")


class Job:
    def __init__(self, front_end, compression, network=None, optimizer=adam, **options):
        self.compression, self.network = compression, network or Network()
        self.model, self.optimizer = front_end(compression, self.network, optimizer, **options)

    def backward(self, step, factor=1):
        self.optimizer.zero_grad()
        (factor * loss(self.model, step)).backward()

    def skip(self):
        """Under Horovod, a loop that drops an update must still exchange its gradients."""
        getattr(self.optimizer, "synchronize", bool)()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        return self.weights()

    def weights(self):
        return fsdp_world.weights(self.network)


class ByHand:
    """Every host in this process. A host's gradient is the mean of its ranks'."""

    def __init__(self, network=None, optimizer=adam, hosts=HOSTS, rate=1.0, momentum=0.0):
        self.shared, self._hosts = network or Network(), hosts
        self.models = {host: copy.deepcopy(self.shared) for host in hosts}
        self._optimizers = {h: optimizer(model.parameters()) for h, model in self.models.items()}
        self._outer = torch.optim.SGD(
            self.shared.parameters(), rate, momentum, nesterov=momentum > 0
        )

    def backward(self, step, only=None):
        for host in only or self.models:
            ranks = [rank for rank, theirs in enumerate(self._hosts) if theirs == host]
            self._optimizers[host].zero_grad()
            (sum(loss(self.models[host], step, rank) for rank in ranks) / len(ranks)).backward()

    def update(self, only=None):
        for host in only or self.models:
            self._optimizers[host].step()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.update()
        return self.weights()

    @torch.no_grad()
    def meet(self, without=None):
        counted = [list(self.models[h].parameters()) for h in self._hosts if h != without]
        for shared, *own in zip(self.shared.parameters(), *counted):
            shared.grad = shared - sum(own) / len(own)
        self._outer.step()
        for model in self.models.values():
            torch._foreach_copy_(list(model.parameters()), list(self.shared.parameters()))
        return self.weights()

    def weights(self):
        return fsdp_world.weights(self.models[self._hosts[RANK]])
