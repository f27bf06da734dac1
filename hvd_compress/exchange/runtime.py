"""What a compressor shares with the exchanges that front ends make from it."""

from __future__ import annotations

import fnmatch
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from ..codecs import EXACT, AutoCodec, Codec
from ..config.options import Options
from ..kernels import Array
from ..policies.rules import OptimizerTraits, advice, refuse_doubling, refuse_unfit
from ..state import Names, Store, TensorSpec, TensorState
from ..state.names import unwrapped
from ..stats import Ledger, TensorStats, shortfall
from ..transport.group import Group

if TYPE_CHECKING:
    from .work import Work

_MEMORY_NOTE = (
    "The optimizer has momentum or a second moment, so ef='corrected' shrinks the residual when "
    "the learning rate rises, but does not enlarge it when the rate falls."
)
_SHARED = ("decay", "factor", "postponed")
OTHER_WEIGHTS = "the compressor's state was saved with other weights than those that are here."


class Meets(Protocol):
    def meet(self) -> None: ...


class Runtime:
    def __init__(self, codec: Codec, options: Options, config: Mapping[str, object]) -> None:
        self.codec, self.options, self.config = codec, options, config
        self.store, self.ledger, self.names = Store(), Ledger(), Names()
        self.ledger.chooses = isinstance(codec, AutoCodec)
        self.ledger.local_steps = options.local_steps
        #: Under local steps: what makes the hosts meet, for each model that has been trained.
        self.meetings: dict[int, Meets] = {}
        #: Makes the group that this compressor trains with, or gives None on a rank outside it.
        self.connect: Callable[[], Group | None] | None = None
        #: What the front end shares among all its users of this compressor.
        self.front_end: object = None
        #: Gives the mark of a weight in `names`, or "" while it has no values.
        self.mark_of: Callable[[Any], str] = lambda weight: ""
        #: Whether state must be exact also if it is read within a step, whatever memory that takes.
        self.saves_within_steps = False
        #: Whether `hvd-compress run` has made it, so that it gives way to the script's own choice
        #: and passes over what it cannot serve, and whether it has done either.
        self.provisional = self.displaced = False
        #: Whether a front end finds each model's optimizers before its first step.
        self.gets_optimizers = False
        #: Whether the optimizer would keep an enlarged residual, and replay it at a higher rate.
        self.optimizer_has_memory = False
        #: The steps that have been started, and neither committed nor aborted.
        self.open_work: list[Work] = []
        self._group_name: Hashable = None
        self._unmatched = list(options.exclude)
        self._adaptive: set[bool] = set()  # of each optimizer that has been seen
        self._advised = self._warned_of_ratio = self._expects = False

    def join(self, name: Hashable, connect: Callable[[], Group | None]) -> None:
        """Tie this compressor to one group of ranks, which is then the one that saves it."""
        if self.connect is not None and self._group_name != name:
            raise ValueError(
                "this compressor already serves another front end or group of ranks; "
                "make one compressor for each"
            )
        self._group_name, self.connect = name, connect

    def expect_compression(self) -> None:
        """On one rank: say so when the compressor or the process ends, if nothing was coded."""
        codes = self.codec.name != EXACT.name and not self.ledger.chooses
        if codes and not (self._expects or self.provisional):
            self._expects = True
            weakref.finalize(self, self.ledger.say_if_idle, self.codec.name)

    def note_names(self, names: Iterable[str]) -> None:
        """Take note of weights that the model has, whether or not they train now."""
        names = list(names)
        self.store.model_names.update(map(unwrapped, names))
        self._unmatched = [p for p in self._unmatched if not fnmatch.filter(names, p)]

    def declare(self, specs: Iterable[TensorSpec]) -> None:
        """Announce tensors. When new ones come, the state of weights that were freed goes."""
        new = [spec for spec in specs if spec.key not in self.store.declared]
        if new:
            self.store.forget(self.names.take_dead())
            self.store.declare({spec.key: spec.shape for spec in new})
            self.note_names(name for spec in new for name in (spec.key, spec.alias or spec.key))

    def abort_work(self) -> None:
        for work in list(self.open_work):
            work.abort()

    def replace(self, tensors: Mapping[str, TensorState], decisions: Mapping[str, Any]) -> None:
        self.abort_work()
        self.store.replace(tensors, decisions)
        self.foreign(tensors)  # A loop may well edit the right weights before its first step.

    def foreign(self, keys: Iterable[str]) -> list[str]:
        """Those of these tensors whose loaded state was saved with other values of the weight."""
        states, weights, found = self.store.tensors, self.names.weights(), []
        for key in keys:
            if (state := states[key]).mark and not state.recognised and key in weights:
                state.recognised = (mark := self.mark_of(weights[key])) == state.mark
                found += [key] * bool(mark and not state.recognised)
        return found

    def adopt_state(self, keys: Collection[str], warn: bool) -> None:
        """Before the first step after a load, when the weights must have been loaded too.

        Each rank decides for itself, so only what may differ among ranks is dropped.
        """
        states, dropped = self.store.tensors, []
        for key in self.foreign(keys):
            for name, array in states[key].own_items():
                if name not in _SHARED:
                    array[:] = 0
                    dropped.append(key)
        for key in keys:
            states[key].mark, states[key].recognised = "", False
        if dropped:
            self.note_fresh_start(f"{OTHER_WEIGHTS} One of those is {dropped[0]!r}.", warn)

    def note_fresh_start(self, reason: str, warn: bool) -> None:
        self.ledger.notes["resumed"] = text = f"The residuals started from zero: {reason}"
        if warn:
            warnings.warn(text, stacklevel=2)

    def whole_states(self, marked: bool) -> dict[str, TensorState]:
        """The states that belong to the weights, which no step that is still open has moved."""
        earlier: dict[int, Array] = {}
        for work in self.open_work:
            earlier.update(work.earlier_residuals())
        weights, states = self.names.weights() if marked else {}, {}
        for key, state in self.store.tensors.items():
            own = key in weights and state.ranks and (state.recognised or not state.mark)
            states[key] = state.stored(earlier, self.mark_of(weights[key]) if own else state.mark)
        return states

    def check_exclusions(self) -> None:
        """Warn once of each pattern in `exclude` that matches no weight."""
        while self._unmatched:
            pattern, names = self._unmatched.pop(0), list(self.store.declared)
            wider = f"*{pattern.strip('*')}*"
            hits = [name for name in names if fnmatch.fnmatchcase(name, wider)]
            hint = f"{wider!r} would match {hits[0]!r}" if hits else f"these begin with {names[:3]}"
            warnings.warn(
                f"the pattern {pattern!r} in exclude matches no weight so far. A pattern must "
                f"match a whole name: {hint}.",
                stacklevel=2,
            )

    def check_ratio(self, tensors: Mapping[str, TensorStats]) -> None:
        """Warn once if these save far less than the codec does."""
        if not self._warned_of_ratio and (text := shortfall(tensors)):
            self._warned_of_ratio = True
            warnings.warn(f"{self.codec.name} saves far less than it can. {text}", stacklevel=2)

    def count_sparse(self, key: str, sent: TensorStats, rank: int, ranks: int) -> None:
        """Count a gradient that was gathered. No plan has its size, so the first steps show it."""
        codes = self.codec.name != EXACT.name and not self.ledger.chooses
        if rank == 0 and codes and 0 < self.ledger.steps - self.options.warmup_steps <= 8:
            self.check_ratio(self.ledger.totals())
        self.ledger.count_gathered(key, sent, ranks)

    def note_rate(self, note: str) -> None:
        """It is left out where no optimizer divides coded values by their second moment."""
        unaffected = self._adaptive == {False} or self.options.local_steps
        self.ledger.notes["rate"] = "" if unaffected else note

    def check_optimizer(self, traits: OptimizerTraits, warn: bool) -> None:
        """Refuse a wrong pair, and warn once of a poor one."""
        refuse_doubling(self.options, traits)
        refuse_unfit(self.codec, self.options, traits)
        self._adaptive.add(traits.adaptive)
        if traits.momentum or traits.adaptive:
            self.optimizer_has_memory = True
            if self.options.ef == "corrected":
                self.ledger.notes["memory"] = _MEMORY_NOTE
        if warn and not self._advised and (text := advice(self.codec, self.options, traits)):
            self._advised = True
            warnings.warn(text, stacklevel=2)
