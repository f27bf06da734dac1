"""A reducer averages one bucket over one group of ranks. Each exchange has a file."""

from .base import BucketPlan, Mean, Reducer, StepNotes
from .gather import GatherReducer
from .low_rank import LowRankReducer
from .sharded import ShardedReducer
from .summed import Allreduce, SummedReducer

#: The reducer for each `BucketPlan.exchange`.
REDUCERS: dict[str, type[Reducer]] = {
    "gather": GatherReducer,
    "sharded": ShardedReducer,
    "allreduce": SummedReducer,
    "low rank": LowRankReducer,
}

__all__ = ["REDUCERS", "Allreduce", "BucketPlan", "Mean", "Reducer", "StepNotes"]
