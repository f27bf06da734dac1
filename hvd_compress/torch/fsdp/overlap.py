"""Sends a sharded model's gradients during the backward pass, once its passes are all alike.

Replicas may use different weights, and asking them costs a trip. So ranks that have seen the same
weights used everywhere in the last passes take the next one to be the same, and start at once. A
replica whose pass is not withdraws in the vote. Then all ask each other, and make the step again.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from ..loops.loop import Loop
from ..work import TensorWork, local
from .seam import Shard, ShardedModel

_PASSES_AFTER_A_CHANGE = 100
_NOTE = (
    "The backward passes differ in the weights that they use, so the exchange waits for the end of "
    f"each until {_PASSES_AFTER_A_CHANGE} in a row are alike."
)
#: The forecasts of the models that are in a backward pass.
_in_pass: weakref.WeakSet[Forecast] = weakref.WeakSet()


class Forecast:
    """What the next pass will use. All ranks learn the same, so it `holds` on all or on none."""

    def __init__(self, notes: dict[str, str]) -> None:
        self.used: set[Shard] | None = None
        self._notes, self._pause = notes, 1
        #: Whether a pass has gone through another sharded model too. A replica that withdraws would
        #: then come to their exchanges in another order than the rest.
        self.shares_passes = False
        #: How often FSDP has reduced each shard in this pass, and in the last one.
        self._counts: collections.Counter[Shard] = collections.Counter()
        self._last_counts = self._counts.copy()

    @property
    def holds(self) -> bool:
        return bool(self.used) and not self._pause

    def learn(self, used: set[Shard], alike: bool, settled: bool = True) -> None:
        """`used` is what any rank has used in a pass. If `alike`, each has used all of it.

        No forecast is made unless every rank is `settled`: it keeps its codec, and shares no pass.
        """
        if not alike or self.used not in (None, used):
            self.miss()
        elif self.used is not None:
            self._pause = max(self._pause - 1, not settled)
        self.used = used
        if self.holds:
            self._notes.pop("overlap", None)

    def miss(self) -> None:
        self._pause, self._notes["overlap"] = _PASSES_AFTER_A_CHANGE, _NOTE

    def final(self, reduced: Sequence[Shard]) -> list[Shard]:
        """Count a reduction, and give the shards that should have their whole gradients now."""
        self._counts.update(reduced)
        _in_pass.add(self)
        for forecast in _in_pass if len(_in_pass) > 1 else ():
            forecast.shares_passes = True
        counts, last, used = self._counts, self._last_counts, self.used if self.holds else None
        return [s for s in reduced if used and s in used and counts[s] == last[s]]

    def end_pass(self) -> None:
        _in_pass.discard(self)
        self._last_counts, self._counts = self._counts, collections.Counter()


class Attempt:
    """One pass's exchange on a forecast. `check` raises if the pass cannot be exchanged.

    An error only makes it give up. The exchange that follows meets it again, and tells all ranks.
    """

    def __init__(
        self,
        loop: Loop,
        model: ShardedModel,
        shards: Sequence[Shard],
        used: set[Shard],
        replicas: int,
        check: Callable[[], None],
    ) -> None:
        self._loop, self._model, self._replicas, self._check = loop, model, replicas, check
        self._indices = {shard: index for index, shard in enumerate(shards)}
        self._idle = [shard for shard in shards if shard not in used]
        self.work: TensorWork | None = None
        self.given_up = False
        self._sent: set[Shard] = set()
        self._multiplied: list[torch.Tensor] = []
        #: Memory that another stream may still read.
        self._in_use: list[torch.Tensor | None] = []

    @torch.no_grad()
    def send(self, shards: Iterable[Shard]) -> None:
        if self.given_up or not (shards := [s for s in shards if s not in self._sent]):
            return
        try:
            if any(shard.pending is None for shard in shards):
                self.give_up()
                return
            work = self.work or self._start()
            with self._model.behind_reduction(shards[0]):
                self._sent.update(shards)
                work.add(
                    list(map(self._indices.__getitem__, shards)), list(map(self._offer, shards))
                )
        except Exception:
            self.give_up()

    def expect_more(self, shards: Sequence[Shard]) -> None:
        """FSDP is about to add to these gradients."""
        if not self._sent.isdisjoint(shards):
            self.give_up()

    @torch.no_grad()
    def give_up(self) -> None:
        """Leave the gradients as FSDP has made them."""
        self.given_up = True
        self._model.join_own_stream()
        if self.work:
            self.work.attempt.abort()
        while self._multiplied:
            self._multiplied.pop().div_(self._replicas)

    def withdraw(self) -> None:
        """Send all that the other replicas expect, marked as withdrawn."""
        self.give_up()
        exchange = self._loop.exchange
        assert exchange is not None
        exchange.drain() if self.work else exchange.abstain()

    def _start(self) -> TensorWork:
        self._check()
        self._loop.updates.before_addition()
        idle = list(map(self._indices.__getitem__, self._idle))
        work = self.work = self._loop.start(self._loop.context(idle, revocable=True))
        work.outlasts_withdrawals = False
        work.add(idle, [local(shard.zeros()) for shard in self._idle])
        return work

    def _offer(self, shard: Shard) -> torch.Tensor:
        self._in_use.append(shard.narrow())
        assert shard.pending is not None
        gradient = local(shard.pending)
        if shard.is_summed:
            self._multiplied.append(gradient.mul_(self._replicas))
        return gradient
