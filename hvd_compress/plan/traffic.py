"""What a step of one plan sends over the slow link, and what stays inside the host.

A host's ranks share its link, so each counts an equal share of what leaves the host. A dense
allreduce, and an allgather that is not relayed, are taken to be rings that leave each host once. On
a single host, every rank's link counts as slow.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..reducers import BucketPlan, Reducer, TwoLevelPlan
from ..state import TensorSpec
from ..stats import Account, TensorStats
from ..transport.group import Collective, Group
from ..transport.relay import relays
from ..transport.topology import Topology
from .buckets import Plan


def link_sharers(topology: Topology, rank: int) -> int:
    """How many ranks share this one's slow link."""
    return len(topology.host_of(rank)) if len(topology.hosts) > 1 else 1


def make_account(
    plan: Plan,
    specs: Sequence[TensorSpec],
    group: Group,
    reducers: Sequence[Reducer],
    frames: Sequence[Collective],
) -> Account:
    """`frames` are the step's collectives that belong to no bucket."""
    account, ranks, sharers = Account(), group.size, link_sharers(plan.topology, group.rank)
    leaving = {"allgather": 1 / sharers, "alltoall": (ranks - sharers) / max(ranks - 1, 1)}
    hosts = len(plan.topology.hosts)
    if relays(group, plan.topology):
        leaving["allgather"] = (hosts - 1) / (ranks - 1)
    wire, total, flat = np.zeros(len(specs)), 0.0, list(frames)

    def count(bucket: BucketPlan, copies: float) -> None:
        np.add.at(wire, bucket.pieces["tensor"], bucket.pieces["length"] * copies)

    for bucket, reducer in zip(plan.buckets, reducers):
        account.messages += len(reducer.collectives)
        if isinstance(bucket, TwoLevelPlan):
            copies = (hosts - 1) * (1 if bucket.between_hosts == "gather" else 2 / hosts) / sharers
            for part in filter(None, bucket.parts):
                count(part, copies)
                total += part.payload_bytes * copies
            # Each part goes to its rank from all others on the host, and comes back.
            back = bucket.shared_bytes or bucket.payload_bytes
            account.local_bytes += (bucket.payload_bytes + back) * (sharers - 1) / sharers
        else:
            gathers = bucket.exchange == "gather"
            share = leaving["allgather"] if gathers else sum(leaving.values()) / ranks
            count(bucket, (ranks - 1) * share)
            flat += reducer.collectives
    for collective in flat:
        total += collective.bytes_sent * leaving[collective.kind]
        account.local_bytes += collective.bytes_sent * (1 - leaving[collective.kind])
    ring = 2 * (ranks - 1) / ranks / sharers
    coded = f"{plan.codec.name}, {plan.exchange}"
    for spec, reason, sent in zip(specs, plan.reasons, wire.tolist()):
        method = f"exact: {reason}" if reason else coded
        account.tensors[spec.key] = TensorStats(method, spec.nbytes * ring, sent)
    account.overhead = total - float(wire.sum())
    account.messages += len(frames)
    if ranks == 1:
        account.messages, account.local_bytes = 0, 0
    return account
