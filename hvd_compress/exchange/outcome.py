"""The ways in which a step can end."""

from __future__ import annotations

import enum


class Outcome(enum.Enum):
    """How `finish` ends, alike on all ranks. After any but the first, the step is aborted."""

    #: The means are in place.
    FINITE = enum.auto()
    #: The means are in place, and one of them is not finite.
    NOT_FINITE = enum.auto()
    #: A rank took back what it had sent early. The gradients are untouched: make another step.
    REDO = enum.auto()
    #: The ranks' `basis` differs. The gradients are untouched: make another step without one.
    UNEVEN = enum.auto()
    #: Only some ranks had counted the last step, which none applied. Now all do. The gradients
    #: are untouched: make another step.
    RECOUNTED = enum.auto()
    #: A rank has other tensors now. The gradients are untouched: make another engine.
    RENEW = enum.auto()

    @property
    def has_means(self) -> bool:
        """If not, no rank's gradients have changed, and all ranks try again."""
        return self in (Outcome.FINITE, Outcome.NOT_FINITE)
