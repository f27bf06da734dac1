"""The gather exchange: every rank gets every payload, and averages them itself."""

from __future__ import annotations

from ..kernels import Kernels
from ..transport.group import Collective, Group, Rounds
from .base import BucketPlan, Mean, Memory, Reducer, StepNotes


class GatherReducer(Reducer):
    def __init__(
        self, plan: BucketPlan, group: Group, kernels: Kernels, arenas: Memory, name: str
    ) -> None:
        super().__init__(plan, group, kernels, arenas, name)
        payload = kernels.zeros(plan.payload_bytes, "uint8")
        self.collectives = [Collective(group, "allgather", name, payload)]

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        (gather,) = self.collectives
        self._encode(notes, gather.data)
        payloads = yield gather
        return self._mean(self.bucket, payloads.reshape(self._group.size, -1))
