"""Whether to send gradients during the backward pass, before the loop is done with them.

That is a bet. If the loop then changes or drops a gradient, the step is made again and the
residuals start from zero. So a loop that has shown such habits is served in `synchronize()`.

The bet also costs a second reading of the gradients, to see that they are unchanged. For a large
model on the CPU that is more than it saves, unless the link is slower than the encoder.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from ...exchange import Work
from ...stats import Ledger

_STEPS_AFTER_A_DROP = 100
# Fewer values than this are read again from a cache, at no cost worth weighing.
_CACHED_VALUES = 1 << 22
# After this many slow steps in a row, that many send early before the link is tried again.
_SLOW_STEPS, _EARLY_STEPS = 2, 1000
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
        #: Whether this rank's last step sent nothing early, and waited long for that.
        self.waited_long = False
        self._costly = False
        self._slow_steps = self._early_steps = 0

    @property
    def auditing(self) -> bool:
        return self._versions is not None

    @property
    def allowed(self) -> bool:
        return not self._pause and not self.auditing

    @property
    def pays(self) -> bool:
        return not self._costly or self._early_steps > 0

    def note_weights(self, weights: Sequence[torch.Tensor]) -> None:
        self._costly = sum(w.numel() for w in weights if w.device.type == "cpu") > _CACHED_VALUES

    def note_exchange(self, work: Work, began_early: bool, all_waited: bool) -> None:
        """A link is slow if all ranks wait. If only some do, they wait for a slower rank."""
        self.waited_long = not began_early and _waited_long(work)
        self._slow_steps = self._slow_steps + 1 if all_waited else 0
        slow = self._slow_steps >= _SLOW_STEPS
        self._early_steps = _EARLY_STEPS if slow else max(self._early_steps - 1, 0)

    def note_arrival(self, gradient: torch.Tensor | None) -> None:
        if self._versions is not None and gradient is not None and not gradient.is_sparse:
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


def _waited_long(work: Work) -> bool:
    """For more than half as long as the coding took."""
    return work.meter.wait_seconds > work.meter.seconds / 3


def _memory(gradient: torch.Tensor) -> int:
    """Views of one buffer share their count of writes."""
    return gradient.untyped_storage().data_ptr()
