"""A plan made ready to run: a reducer for each bucket, with its buffers."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence

import numpy as np

from ..kernels import Kernels, Table, make_pieces
from ..plan.buckets import Plan
from ..plan.traffic import make_account
from ..reducers import REDUCERS
from ..state import Arenas, TensorSpec
from ..transport.group import Collective, Group

ROLL_FIELDS, VOTE_FIELDS = 2, 2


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
        self.plan, self.specs, self.group, self.kernels, self.arenas = (
            plan,
            specs,
            group,
            kernels,
            arenas,
        )
        self.reducers = [
            REDUCERS[bucket.exchange](
                bucket, group, kernels, arenas, f"{name}.{plan.codec.name}.{n}"
            )
            for n, bucket in enumerate(plan.buckets)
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
        self.piece_spans = list(map(slice, ends, ends[1:]))
        sizes = np.array(arenas.tensors.sizes, np.int64)
        #: Every tensor as one piece.
        self.whole = Table(
            arenas.tensors, make_pieces(tensor=np.flatnonzero(sizes), size=sizes[sizes > 0])
        )
        #: A positive int32 that tells this plan's codec from others that ranks might choose.
        self.mark = zlib.crc32(repr(plan.codec).encode()) // 4 + 1
        # Where collectives have names the buckets wait for the roll call, so the host must see it.
        roll = (kernels if group.ordered else np).zeros(8 * ROLL_FIELDS, "uint8")
        self.roll_call = Collective(group, "allgather", f"{name}.roll", roll, roll_call=True)
        vote = kernels.zeros(8 * VOTE_FIELDS, "uint8")
        self.vote = Collective(group, "allgather", f"{name}.vote", vote)
        self.account = make_account(plan, specs, group, self.reducers, [self.roll_call, self.vote])
        #: Whether a step has measured the codec's error yet.
        self.sampled = False

    def fit_state(self, feedback: bool) -> None:
        # With two levels, feedback is on the parts that this rank owns and not on its gradients.
        whole = feedback and not self.plan.topology.two_levels
        feeds_back = [whole and not reason for reason in self.plan.reasons]
        served = [r.served for r in self.reducers if feedback and r.served is not None]
        owned = [
            r.owned
            for r in self.reducers
            if feedback and r.owned is not None and not self.plan.reasons[r.owned.indices[0]]
        ]
        self.arenas.fit(feeds_back, served, owned)
        self.arenas.tensors.feedback_rate = self.plan.codec.traits.feedback_rate
