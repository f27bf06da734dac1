"""Ranks of the real core in this process."""

import numpy as np

import hvd_compress
from benchmarks.inprocess import Cluster
from hvd_compress.kernels.arrays import to_host
from hvd_compress.state import TensorSpec
from tests.model import pending
from tests.support import assert_same_bits, normal

SHAPES = {"matrix": (60, 90), "vector": (1300,), "scalar": (), "empty": (0, 3)}


class Job:
    """`make` gives each rank's compressor, unless it is a list of them."""

    def __init__(self, make, ranks=2, shapes=SHAPES, **how):
        self.compressors = make if isinstance(make, list) else [make() for _ in range(ranks)]
        self.shapes, self.ranks = shapes, len(self.compressors)
        specs = [TensorSpec(name, shape) for name, shape in shapes.items()]
        self.cluster = Cluster(self.compressors, specs, **how)

    def draw(self, step):
        return [
            {
                n: np.asarray(normal(s, step, rank, i))
                for i, (n, s) in enumerate(self.shapes.items())
            }
            for rank in range(self.ranks)
        ]

    def step(self, gradients, weights=None, **how):
        """The means by name, which all ranks must agree on. `finite` keeps their verdict."""
        adopt = self.cluster.exchanges[0].kernels.adopt
        flat = [
            [adopt(np.array(own[n], np.float32).ravel()) for n in self.shapes] for own in gradients
        ]
        weights = [adopt(weights[name].ravel()) for name in self.shapes] if weights else ()
        (self.finite,) = set(self.cluster.step(flat, weights, **how))
        for own in flat[1:]:
            for got, wanted in zip(own, flat[0]):
                assert_same_bits(to_host(got), to_host(wanted))
        return {n: to_host(x).reshape(s) for (n, s), x in zip(self.shapes.items(), flat[0])}

    def train(self, steps):
        return [self.step(self.draw(step)) for step in steps][-1]

    def pending(self, name="matrix"):
        return sum(pending(compression.state_dict(), name) for compression in self.compressors)

    def save(self, path):
        self.cluster.world.each(lambda rank: hvd_compress.save(self.compressors[rank], path))

    def load(self, path):
        self.cluster.world.each(lambda rank: hvd_compress.load(self.compressors[rank], path))


def mean_of(gradients, name="matrix"):
    return np.mean([own[name] for own in gradients], 0)


def assert_same_means(got, wanted):
    for name in wanted:
        assert_same_bits(got[name], wanted[name])
