"""Ranks agree at each step on which gradients exist, and so on the engine to use.

A tape has no fixed list of weights, and any gradient may be None on some ranks only.
"""

from __future__ import annotations

import collections
import dataclasses
import functools

import horovod.tensorflow as hvd
import numpy as np

from ..exchange import Engine, Runtime, handshake
from ..state import TensorSpec
from ..transport.group import JOIN_REFUSAL, Collective
from ..transport.horovod_tensorflow import HorovodGroup, connect
from .gradients import DENSE
from .keys import Keys
from .pool import Pool

_NAME = "hvd_compress.attendance"
_MOST_ENGINES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One call's weights, with a character from `gradients.KINDS` for each."""

    specs: list[TensorSpec]
    kinds: str
    summed: bool

    @functools.cached_property
    def label(self) -> str:
        return handshake.digest([[spec.key for spec in self.specs], self.kinds, self.summed])

    def positions(self, kind: str) -> list[int]:
        """Last first, which is the order that gradients come in."""
        return [i for i in reversed(range(len(self.kinds))) if self.kinds[i] == kind]


class Peers:
    """What all the tapes and optimizers of one compressor share."""

    def __init__(self, runtime: Runtime, process_set: hvd.ProcessSet) -> None:
        self.keys = Keys(runtime)
        self.pools: dict[str, Pool] = collections.defaultdict(Pool)
        #: Keys that a tape has reduced, so that an optimizer must not.
        self.taped: set[str] = set()
        self._runtime, self._process_set = runtime, process_set
        self._group: HorovodGroup | None = None
        self._engines: dict[str, Engine] = {}
        self._disputes: dict[str, str] = {}

    @classmethod
    def of(cls, runtime: Runtime, process_set: hvd.ProcessSet) -> Peers:
        runtime.join(("tensorflow", process_set.process_set_id), lambda: connect(process_set))
        if not isinstance(runtime.front_end, Peers):
            runtime.front_end = cls(runtime, process_set)
        return runtime.front_end

    @property
    def group(self) -> HorovodGroup:
        if self._group is None or self._group.expired():
            self._group = HorovodGroup(self._process_set)
            self._runtime.store.abort_steps()
            self._engines.clear()
        return self._group

    def kinds_for_graph(self, request: Request) -> str:
        """A graph cannot change its outputs later, so ranks compare theirs at the first trace.

        Later traces may be one rank's alone, as may a new elastic worker's first.
        """
        weights = handshake.digest([spec.key for spec in request.specs])
        if weights not in self._disputes:
            alone = self.group.elastic
            everyone = [request.kinds] if alone else self._compare(request, fixed=False)
            self._disputes[weights] = "".join(
                max(kinds) if len(set(kinds)) > 1 else "0" for kinds in zip(*everyone)
            )
        return "".join(map(max, request.kinds, self._disputes[weights]))

    def attend(self, request: Request, fixed: bool) -> tuple[Request, Engine]:
        """The request that all ranks will serve, which must be this one if it is `fixed`.

        This takes the place of the step's own roll call.
        """
        group, store = self.group, self._runtime.store
        self._close_steps()
        engine = self._engines.pop(request.label, None)
        progress = engine and [engine.name, *engine.progress()]
        mark = handshake.digest([request.label, progress, store.decisions])
        own = np.frombuffer(mark.encode(), np.uint8)
        roll = Collective(group, "allgather", _NAME, own, roll_call=True)
        marks = group.run(roll).reshape(-1, len(own))
        if not marks.all():
            raise ValueError(JOIN_REFUSAL)
        if (marks != own).any() or (engine and not engine.progress()[1]):
            everyone = self._compare(request, fixed)
            if len(set(everyone)) > 1:
                self._keep(request, engine)
                union = "".join(map(max, zip(*everyone)))
                return self.attend(dataclasses.replace(request, kinds=union), fixed)
            engine = None
        if engine is None:
            dense = [request.specs[position] for position in request.positions(DENSE)]
            engine = Engine(self._runtime, dense, group, summed=request.summed)
            self._forget_dead_weights()
        self._keep(request, engine)
        return request, engine

    def _close_steps(self) -> None:
        """Finish the messages of a step that an error cut short, unless its ranks may be gone."""
        for label, engine in list(self._engines.items()):
            if not engine.usable or (engine.busy and engine.group.elastic):
                engine.abort_step()
                engine.group.release()
                del self._engines[label]
            else:
                engine.close_step()

    def _forget_dead_weights(self) -> None:
        known = self._runtime.store.declared
        for key in self.pools.keys() - known.keys():
            del self.pools[key]
        for label, engine in list(self._engines.items()):
            if any(spec.key not in known for spec in engine.specs):
                del self._engines[label]

    def _keep(self, request: Request, engine: Engine | None) -> None:
        if engine is not None:
            self._engines[request.label] = engine
        if len(self._engines) > _MOST_ENGINES:
            del self._engines[next(iter(self._engines))]

    def _compare(self, request: Request, fixed: bool) -> list[str]:
        """Each rank's kinds. Every rank raises if they are not of the same weights."""
        facts = {f"weight {i}": f"{s.key} {s.dtype} {s.shape}" for i, s in enumerate(request.specs)}
        everyone = self.group.gather_json(_NAME, [facts, request.kinds, fixed])
        handshake.require_equal([facts for facts, _, _ in everyone])
        for position, spec in enumerate(request.specs):
            most = max(kinds[position] for _, kinds, _ in everyone)
            for rank, (_, kinds, is_fixed) in enumerate(everyone):
                if is_fixed and kinds[position] != most:
                    raise ValueError(
                        f"rank {rank}'s graph has no dense gradient for {spec.alias or spec.key}, "
                        "but another rank's has. Choose between branches with tf.cond, or pass "
                        "unconnected_gradients='zero' to tape.gradient."
                    )
        return [kinds for _, kinds, _ in everyone]
