"""A reducer averages one bucket over one group of ranks. Each exchange has a file."""

from .base import BucketPlan, Mean, Reducer, StepNotes
from .flat import FLAT_REDUCERS
from .summed import Allreduce
from .two_level import TwoLevelPlan, TwoLevelReducer

#: The reducer for each `BucketPlan.exchange`.
REDUCERS: dict[str, type[Reducer]] = {**FLAT_REDUCERS, "two levels": TwoLevelReducer}
