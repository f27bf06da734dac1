"""Ranks agree at each step on which gradients exist, and so on the exchange to use.

A tape has no fixed list of weights, and any gradient may be None on some ranks only.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Sequence

import horovod.tensorflow as hvd
import tensorflow as tf

from ..compressors import Compressor
from ..exchange import Exchange, ExchangePool, Runtime, Undecided
from ..state import TensorSpec
from ..transport.agreement import digest
from ..transport.horovod_tensorflow import HorovodGroup, connect
from .gradients import DENSE, SPARSE
from .keys import Keys
from .pool import Pool
from .updates import UpdateTracker


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One call's weights, with the character that `gradients.kind_of` gives for each."""

    specs: list[TensorSpec]
    kinds: str
    summed: bool

    @functools.cached_property
    def label(self) -> str:
        return digest([[spec.key for spec in self.specs], self.kinds, self.summed])

    def positions(self, kind: str) -> list[int]:
        """Last first, which is the order that gradients come in."""
        return [i for i in reversed(range(len(self.kinds))) if self.kinds[i] == kind]


class Peers:
    """What all the tapes and optimizers of one compressor share."""

    def __init__(self, runtime: Runtime, undecided: Undecided, process_set: hvd.ProcessSet) -> None:
        self._undecided = undecided
        self._trackers: weakref.WeakKeyDictionary[Exchange, UpdateTracker]
        self._trackers = weakref.WeakKeyDictionary()
        self.keys = Keys(runtime)
        self.pools: dict[str, Pool] = collections.defaultdict(Pool)
        #: The norm that the loop has clipped each key's mean to, alone or with others.
        self.clips: dict[str, float] = {}
        #: Keys that a tape has reduced, so that an optimizer must not.
        self.taped: set[str] = set()
        self._runtime, self._process_set = runtime, process_set
        self._group: HorovodGroup | None = None
        self._exchanges = ExchangePool()
        self._disputes: dict[str, str] = {}

    @classmethod
    def of(cls, compression: Compressor, process_set: hvd.ProcessSet) -> Peers:
        runtime = compression._runtime
        runtime.join(("tensorflow", process_set.process_set_id), lambda: connect(process_set))
        if not isinstance(runtime.front_end, Peers):
            runtime.front_end = cls(runtime, compression._undecided, process_set)
            if hvd.is_initialized() and process_set.rank() == 0:
                runtime.expect_compression()
        return runtime.front_end

    @property
    def group(self) -> HorovodGroup:
        if self._group is None or self._group.expired():
            self._group = HorovodGroup(self._process_set)
            self._undecided.conclude()
            self._runtime.abort_work()
            self._exchanges.clear()
        return self._group

    def tracker(self, exchange: Exchange) -> UpdateTracker:
        return self._trackers[exchange]

    def kinds_for_graph(self, request: Request, variables: Sequence[tf.Variable]) -> str:
        """A graph cannot change its outputs later, so ranks compare theirs at the first trace.

        Later traces may be one rank's alone, as may a new elastic worker's first.
        """
        weights = digest([spec.key for spec in request.specs])
        if weights not in self._disputes:
            alone = self.group.elastic
            everyone = [request.kinds] if alone else self._compare(request, variables, False)
            self._disputes[weights] = "".join(
                max(kinds) if len(set(kinds)) > 1 else "0" for kinds in zip(*everyone)
            )
        return "".join(map(max, request.kinds, self._disputes[weights]))

    def agree(
        self, request: Request, variables: Sequence[tf.Variable], fixed: bool
    ) -> tuple[Request, Exchange]:
        """The request that all ranks will serve, which must be this one if it is `fixed`."""
        group = self.group
        for tracker in list(self._trackers.values()):
            if not tracker.keys.isdisjoint(spec.key for spec in request.specs):
                tracker.conclude()
        self._drain()
        if exchange := self._exchanges.find(request.label, group):
            return request, exchange
        everyone = self._compare(request, variables, fixed)
        if len(set(everyone)) > 1:
            union = "".join(map(max, zip(*everyone)))
            return self.agree(dataclasses.replace(request, kinds=union), variables, fixed)
        dense = request.positions(DENSE)
        specs = list(map(self.keys.settled, request.specs, variables))
        self._runtime.declare(specs[p] for p in (*dense, *request.positions(SPARSE)))
        exchange = Exchange(self._runtime, [specs[p] for p in dense], group, summed=request.summed)
        keys = [request.specs[position].key for position in dense]
        self._trackers[exchange] = UpdateTracker(self._undecided, keys, self.clips)
        for key in self.keys.own.take_dead():
            self.pools.pop(key, None)
        return request, self._exchanges.add(request.label, exchange)

    def _drain(self) -> None:
        """Finish the messages of a step that an error cut short, unless its ranks may be gone."""
        for work in [work for work in self._runtime.open_work if work not in self._undecided]:
            work.abort()
        for label, exchange in list(self._exchanges.items()):
            if not exchange.usable or (exchange.busy and exchange.group.elastic):
                self._exchanges.pop(label).group.release()
            elif exchange.busy:
                exchange.drain()

    def _compare(
        self, request: Request, variables: Sequence[tf.Variable], fixed: bool
    ) -> list[str]:
        """Each rank's kinds. Every rank raises if they are not of the same weights."""
        self.keys.settle(request.specs, variables, self.group)
        everyone = self.group.gather_json("hvd_compress.kinds", [request.kinds, fixed])
        for position, spec in enumerate(request.specs):
            most = max(kinds[position] for kinds, _ in everyone)
            for rank, (kinds, is_fixed) in enumerate(everyone):
                if is_fixed and kinds[position] != most:
                    raise ValueError(
                        f"rank {rank}'s graph has no dense gradient for {spec.alias or spec.key}, "
                        "but another rank's has. Choose between branches with tf.cond, or pass "
                        "unconnected_gradients='zero' to tape.gradient."
                    )
        return [kinds for kinds, _ in everyone]
