"""The gather exchange: every rank gets every payload, and averages them itself."""

from __future__ import annotations

from ..transport.group import Rounds
from .base import Mean, Reducer, StepNotes, message


class GatherReducer(Reducer):
    def _prepare(self, name: str) -> None:
        size = self.plan.payload_bytes
        self.collectives = [message(self._group, self._kernels, "allgather", name, size)]

    def reduce(self, notes: StepNotes) -> Rounds[Mean]:
        (gather,) = self.collectives
        self._encode(notes, gather.data)
        payloads = yield gather
        return self._mean(self.bucket, payloads.reshape(self._group.size, -1))
