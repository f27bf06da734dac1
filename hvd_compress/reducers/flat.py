"""The reducers that treat all ranks of a group alike."""

from __future__ import annotations

from .base import BucketPlan, Reducer
from .gather import GatherReducer
from .low_rank import LowRankReducer
from .sharded import ShardedReducer
from .summed import SummedReducer, shard_bytes

#: The reducer for each `BucketPlan.exchange`.
FLAT_REDUCERS: dict[str, type[Reducer]] = {
    "gather": GatherReducer,
    "sharded": ShardedReducer,
    "allreduce": SummedReducer,
    "low rank": LowRankReducer,
}


def count_rounds(exchange: str, ranks: int) -> int:
    """How many collectives such a reducer yields, for a rank that must join in without one."""
    summed = 1 if ranks <= 2 else 2
    return {"gather": 1, "sharded": 2, "allreduce": summed, "low rank": 2 * summed}[exchange]


def last_payloads(plan: BucketPlan, ranks: int) -> tuple[int, int]:
    """The rows, and the bytes in each, that such a reducer decodes in the end. Not for low rank."""
    if count_rounds(plan.exchange, ranks) == 1:
        return ranks, plan.payload_bytes
    return 1, ranks * shard_bytes(plan.payload_bytes, ranks)
