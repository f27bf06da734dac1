"""A plan made ready to run: a reducer for each bucket, with its buffers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ..kernels import Array, Kernels, Table, make_pieces
from ..plan.buckets import Plan
from ..plan.traffic import make_account
from ..reducers import REDUCERS
from ..state import Arenas, TensorSpec
from ..transport.group import Collective, Group, Progress
from ..transport.relay import Routes
from ..transport.turns import take_turns
from .scales import Scales
from .silence import Silence

_ROLL_BYTES, _VOTE_BYTES = 24, 8


class Pipeline:
    """It serves every step until the codec changes, and holds nothing of any of them."""

    def __init__(
        self,
        plan: Plan,
        specs: Sequence[TensorSpec],
        group: Group,
        kernels: Kernels,
        arenas: Arenas,
        name: str,
    ) -> None:
        vote = kernels.zeros(_VOTE_BYTES, "uint8")
        #: The ranks for what they say between steps, and then for the steps' own messages.
        self.ranks = group
        self.group = group = group.for_steps(vote)
        self.plan, self.specs = plan, specs
        self.kernels, self.arenas = kernels, arenas
        prefix = f"{name}.{plan.codec.name}"
        #: Reducers take the addresses of these.
        self.scales = Scales(plan, specs, kernels, arenas)
        self.reducers = [
            REDUCERS[bucket.exchange](bucket, group, kernels, arenas, f"{prefix}.{number}")
            for number, bucket in enumerate(plan.buckets)
        ]
        #: The numbers of the buckets that hold each tensor, and how many tensors each bucket has.
        self.buckets_of: list[list[int]] = [[] for _ in specs]
        self.tensor_counts = []
        for number, reducer in enumerate(self.reducers):
            tensors = set(reducer.bucket.table.indices)
            self.tensor_counts.append(len(tensors))
            for index in tensors:
                self.buckets_of[index].append(number)
        ends = [0, *itertools.accumulate(len(r.bucket.table) for r in self.reducers)]
        #: Where each bucket's pieces lie among those of all.
        self._piece_spans, self.piece_count = list(map(slice, ends, ends[1:])), ends[-1]
        sizes = np.array(arenas.tensors.sizes, np.int64)
        pieces = make_pieces(tensor=np.flatnonzero(sizes), size=sizes[sizes > 0])
        #: Every tensor as one piece.
        self.whole = Table(arenas.tensors, pieces)
        # Only an ordered group's step can go on while the answers are still on a device.
        roll = (kernels if group.ordered else np).zeros(_ROLL_BYTES, "uint8")
        self.roll_call = Collective(group, "allgather", f"{name}.roll", roll, roll_call=True)
        self.vote = Collective(group, "allgather", f"{name}.vote", vote)
        self.silence = Silence(specs, kernels, arenas, f"{name}.woken")
        self.routes = Routes(group, kernels, plan.topology)
        #: All of a step's messages: the roll call, those of each bucket, and the vote.
        exchanges = [[self.roll_call], *(r.collectives for r in self.reducers), [self.vote]]
        self.collectives = list(map(self.routes.add, exchanges))
        rounds, pauses = list(map(len, self.collectives)), group.progress is Progress.CALLER
        self.turns = take_turns(rounds, pauses) if group.ordered else None
        self.account = make_account(plan, specs, group, self.reducers, [self.roll_call, self.vote])
        #: Whether a step has measured the codec's error yet.
        self.sampled = False
        #: What `Exchange.norm_inflation` has worked out, by the number of steps.
        self.norm_inflation: dict[int, list[float]] = {}

    def bind_checksums(self, bucket: int, checksums: Array | None) -> Table:
        """Give a bucket's table its part of an array that has an entry for every piece."""
        table = self.reducers[bucket].bucket.table
        table.checksums = None if checksums is None else checksums[self._piece_spans[bucket]]
        return table

    def fit_state(self, feedback: bool, decays: bool) -> None:
        """If the compressor `decays` the weights, none of them stays still."""
        # With two levels, feedback is on the parts that this rank owns and not on its gradients.
        whole = feedback and not self.plan.topology.two_levels
        feeds_back = [whole and not reason for reason in self.plan.reasons]
        reducers, reasons = self.reducers if feedback else [], self.plan.reasons
        shards = [r.shard_pieces for r in reducers if r.shard_pieces is not None]
        parts = [r.host_pieces for r in reducers if r.host_pieces is not None]
        parts = [part for part in parts if not reasons[part.indices[0]]]
        self.arenas.fit(feeds_back, shards, parts)
        self.scales.fit()
        self.silence.fit([] if decays else self.plan.rotated, parts)
        self.arenas.tensors.feedback_rate = self.plan.codec.traits.feedback_rate
