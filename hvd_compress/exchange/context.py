"""What a client says of a step when it starts one, and what it is told in the end."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class StepContext:
    loss_scale: float = 1.0
    #: Each tensor's learning rate, for corrected feedback.
    rates: Sequence[float] | None = None
    #: The indices of the tensors that are frozen on this rank.
    frozen: Sequence[int] = ()
    #: Whether a rank may withdraw. Then no mean is written until every rank has voted.
    revocable: bool = False
    #: A digest of what the client has taken from the tensors, and will add to the means.
    accumulated_digest: int = 0
    #: Whether the ranks have just passed `check_in_sync`, so that no roll call is needed.
    checked: bool = False


class Outcome(enum.Enum):
    """How `wait` ends, alike on all ranks. After any but the first, the work is aborted."""

    FINITE = enum.auto()
    NOT_FINITE = enum.auto()
    #: A rank has taken back what it had sent.
    WITHDRAWN = enum.auto()
    #: Only some ranks had counted the last step, which none applied. Now all count it. Or they had
    #: learnt different scales or silent weights, and have now forgotten those.
    RECOUNTED = enum.auto()
    #: The ranks had different tensors frozen, under momentum or decay. Now they know which rest.
    FROZEN = enum.auto()
    #: The ranks' `accumulated_digest` differs, so they must send their tensors whole.
    UNEVEN = enum.auto()
    #: A rank has other tensors now, so all must make another exchange.
    RENEW = enum.auto()

    @property
    def has_means(self) -> bool:
        """If not, no rank's tensors have changed, and all ranks try again."""
        return self in (Outcome.FINITE, Outcome.NOT_FINITE)
