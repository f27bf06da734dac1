"""Whether to send gradients during the backward pass, before the loop is done with them.

That is a bet. If the loop then changes or drops a gradient, the step is made again and the
residuals start from zero. So a loop that has shown such habits is served in `synchronize()`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from ..stats import Ledger

_STEPS_AFTER_A_DROP = 100
_NOTE = (
    "This loop changes gradients, the learning rate or the loss scale after backward(), so the "
    "exchange waits for step(). To clip the means and send earlier, call "
    "optimizer.synchronize() first."
)


class Overlap:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._pause = 0.0  # steps
        #: In the first step, the count of writes to each gradient's memory at its last hook.
        self._versions: dict[int, int] | None = {}

    @property
    def auditing(self) -> bool:
        return self._versions is not None

    @property
    def allowed(self) -> bool:
        return not self._pause and not self.auditing

    def note_arrival(self, gradient: torch.Tensor) -> None:
        if self._versions is not None and not gradient.is_sparse:
            self._versions[_memory(gradient)] = gradient._version

    def note_step(self, gradients: Iterable[torch.Tensor | None]) -> None:
        """Look at the gradients as the exchange finds them."""
        versions, self._versions, self._pause = self._versions, None, max(self._pause - 1, 0)
        if versions:
            now = {_memory(g): g._version for g in gradients if g is not None and not g.is_sparse}
            if not versions.items() <= now.items():
                self.stop()

    def note_drop(self) -> None:
        self._pause = max(self._pause, _STEPS_AFTER_A_DROP)
        self._versions = self._versions and {}

    def stop(self) -> None:
        self._pause, self._ledger.notes["overlap"] = math.inf, _NOTE


def _memory(gradient: torch.Tensor) -> int:
    """Views of one buffer share their count of writes."""
    address: int = gradient.untyped_storage().data_ptr()
    return address
