"""The weights that all hosts had at their last meeting, and the outer step that moves them.

With s those weights and w a host's own, a meeting takes the compressed mean d of s - w, with the
core's Nesterov momentum. Then s = s - outer_lr d, and w = s.

Each of a host's n ranks keeps an nth of every tensor of s. It offers n times the change in that
part, and zeros in the rest, so that the mean over all ranks is the mean over the hosts.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ...exchange import Exchange, Outcome, Runtime, StepContext
from ...plan.traffic import link_sharers
from ...state import TensorSpec
from ...stats import Account, TensorStats
from ...transport.agreement import require_equal
from .. import back_ends
from ..loops.samples import mark_of
from ..work import TensorWork, local
from .hosts import Hosts
from .jumps import Jumps
from .replica import Replica


class Survey(NamedTuple):
    """What a rank has found of its weights since the last meeting."""

    finite: int = 0
    moved: int = 0
    jumped: int = 0
    #: Of which weights have copies, and of the values of the new copies.
    digest: int = 0
    #: Of what it would say in the core's roll call, or 0 if that must be held.
    answer: int = 0


class SharedWeights:
    """It covers the weights that were trained in this round. Frozen ones cost nothing."""

    def __init__(self, runtime: Runtime, replica: Replica) -> None:
        self._runtime, self._replica = runtime, replica
        self.exchange: Exchange | None = None
        #: What dense training would send in a step.
        self.account = Account()
        #: The weights in the exchange, and those that have been trained since the last meeting.
        self._indices: list[int] = []
        self._trained: set[int] = set()
        #: This rank's part of each shared weight, by index.
        self._parts: dict[int, torch.Tensor] = {}
        #: Of the weights that were copied since the last meeting, and so may differ among hosts.
        self._marks: dict[int, str] = {}
        self._loads = runtime.store.loads
        self._jumps, self._steps = Jumps(), 0
        #: The weights that have ever had a copy, in that order.
        self._followed: dict[int, None] = {}

    @functools.cached_property
    def hosts(self) -> Hosts:
        return self._replica.find_hosts()

    def connect(self) -> None:
        """On all ranks. The handshake comes first, since it names the options that differ."""
        runtime, replica, weights = self._runtime, self._replica, self._replica.weights()
        self._indices = indices = sorted(self._parts or _trainable(weights), reverse=True)
        specs = list(map(replica.describe, indices))
        kernels = back_ends.choose(runtime, {weights[index].device for index in indices})
        self.exchange = None  # Free its buffers first.
        changes = [dataclasses.replace(spec, dtype="float32") for spec in specs]
        self.exchange = Exchange(runtime, changes, replica.group, kernels)
        replica.after_connecting()
        self.account = self._make_account(specs)

    def follow(self) -> None:
        """After each backward pass, and before its update: copy the weights that have no copy."""
        weights, store = self._replica.weights(), self._runtime.store
        if self.exchange is None or self._loads != store.loads:
            self._parts, self._marks, self._loads = {}, {}, store.loads
            self._jumps = Jumps()
            if self.exchange is None:
                self.connect()
            assert self.exchange is not None
            self.exchange.prepare(StepContext())  # Loaded state must meet the loaded weights.
        self._trained.update(_trainable(weights))
        for index in self._trained - self._parts.keys():
            self._parts[index] = self._part_of(local(weights[index])).clone()
            self._marks[index], self._followed[index] = mark_of(weights[index]), None
        self.note_edits()
        self._steps += 1

    def note_edits(self) -> None:
        """No optimizer has moved the weights since the last note."""
        self._jumps.note(self._sample(), self._steps)

    def note_update(self) -> None:
        """After an optimizer's step."""
        self._jumps.note(self._sample(), None)

    def survey(self) -> Survey:
        """Before a meeting."""
        if self._loads != self._runtime.store.loads:
            self.follow()
        for index in self._parts.keys() - self._trained if self._trained else ():
            del self._parts[index]
            self._marks.pop(index, None)
        self.note_edits()
        sums = [weight.sum(dtype=torch.float32) for weight in self._own(sorted(self._parts))]
        finite = bool(torch.stack([each.to(sums[0].device) for each in sums]).isfinite().all())
        marks = sorted((self._key_of(index), self._marks.get(index, "")) for index in self._parts)
        jumped = not self._parts.keys().isdisjoint(self._jumps.find())
        said = self.exchange.answer() if self.exchange and self.exchange.usable else None
        answer = 1 + zlib.crc32(said.pack().data) if said and said.codec else 0
        moved, digest = self._jumps.have_moved(), zlib.crc32(repr(marks).encode())
        return Survey(finite, moved, jumped, digest, answer)

    def compare(self, sound: Collection[int], edited: bool) -> tuple[set[int], set[int]]:
        """On all ranks: the weights to average exactly, and those to leave as they are.

        The first have had unequal copies, or have jumped in the same step on all `sound` ranks, as
        at a load. The second are equal everywhere, after a jump or if they were only `edited`.
        """
        group, weights, jumps = self._replica.group, self._replica.weights(), self._jumps.find()
        indices = {self._key_of(index): index for index in self._parts}
        own = {
            key: [self._marks.get(index), jumps.get(index, []), mark_of(weights[index])]
            for key, index in indices.items()
        }
        with self._runtime.ledger.waiting():
            everyone = group.gather_json(__name__, own)
        if any(theirs.keys() != own.keys() for theirs in everyone):
            facts = {f"the weight {key!r}": "trained" for key in own}
            require_equal(group, facts, "Train the same weights on every host.")
        baseless, equal = set(), set()
        for key, index in indices.items():
            copies, steps, values = zip(*(theirs[key] for theirs in everyone))
            jumped = bool(set.intersection(*(set(steps[rank]) for rank in sound)))
            if (jumped or edited) and len(set(values)) == 1:
                equal.add(index)
            elif jumped or len(set(copies)) > 1:
                baseless.add(index)
        return baseless, equal

    def step(
        self, share: float, checked: bool, exact: Collection[int] = (), equal: Collection[int] = ()
    ) -> None:
        """On all ranks: make the weights equal. This rank's count `share` times in the mean.

        The `exact` ones are averaged themselves and uncoded, and the `equal` ones stay as they are.
        Ranks that have `checked` their answers need no roll call, which is a trip under Horovod.
        """
        if self._parts.keys() != set(self._indices):
            self.connect()
        self._average_weights(exact, share)
        self._adopt(settled := {*exact, *equal})
        if (coded := self._parts.keys() - settled) and not self._step_by_change(share, checked):
            self._average_weights(coded, share)
            self._adopt(coded)
        self._marks = {}
        self._begin_round()

    def go_back(self) -> None:
        """In the place of `step`: drop the round."""
        self._spread(indices := sorted(self._parts), self._new_changes(indices))
        self._begin_round()

    def _step_by_change(self, share: float, checked: bool) -> bool:
        """False if the change is too large for the codec."""
        assert self.exchange is not None
        indices, coding = self._indices, self._runtime.ledger.coding
        with coding():
            changes = self._new_changes(indices)
            for index, weight, change in zip(indices, self._own(indices), changes):
                self._offer(self._parts[index], weight, change, share * self.hosts.inside.size)
        work = TensorWork(self.exchange, StepContext(checked=checked))
        work.add(range(len(changes)), changes)
        if work.wait() is not Outcome.FINITE:
            return False
        work.attempt.commit()
        with coding():
            for index, change in zip(indices, changes):
                self._parts[index].sub_(self._part_of(change), alpha=self._runtime.options.outer_lr)
            self._spread(indices, changes)
        return True

    def _offer(
        self, shared: torch.Tensor, weight: torch.Tensor, change: torch.Tensor, factor: float
    ) -> None:
        if factor != 1 or self.hosts.inside.size > 1:
            change.zero_()
        if factor:  # Otherwise the weight may not be finite.
            part = torch.sub(shared.to(change), self._part_of(weight), out=self._part_of(change))
            if factor != 1:
                part.mul_(factor)

    def _average_weights(self, indices: Collection[int], share: float) -> None:
        weights, across = self._own(sorted(indices, key=self._key_of)), self.hosts.across
        if size := sum(max(weight.element_size(), 4) * weight.numel() for weight in weights):
            with self._runtime.ledger.waiting():
                across.add_up(weights, share / across.size)
            self._runtime.ledger.count_exact_meeting(2 * size * (across.size - 1) / across.size)

    def _adopt(self, indices: Collection[int]) -> None:
        """Take these weights as the shared ones, with no residual or momentum."""
        assert self.exchange is not None
        for index, weight in zip(indices, self._own(list(indices))):
            self._parts[index].copy_(self._part_of(weight))
        if indices:
            self.exchange.prepare(StepContext())
            self.exchange.forget(list(map(self._key_of, indices)))

    def _spread(self, indices: Sequence[int], room: Sequence[torch.Tensor]) -> None:
        """Put the host's parts together, in the weights' place."""
        parts = [self._parts[index] for index in indices]
        if self.hosts.inside.size > 1:
            for whole, part in zip(room, parts):
                self._part_of(whole.zero_()).copy_(part)
            parts, by_key = list(room), dict(zip(map(self._key_of, indices), room))
            self.hosts.inside.add_up([by_key[key] for key in sorted(by_key)])
        for weight, shared in zip(self._own(indices), parts):
            weight.copy_(shared.view(weight.shape))

    def _begin_round(self) -> None:
        self._trained, self._steps = set(), 0
        self._jumps.begin_round(self._sample())
        self._replica.after_meeting()

    def _new_changes(self, indices: Sequence[int]) -> list[torch.Tensor]:
        return [
            w.new_empty(w.shape, dtype=torch.promote_types(w.dtype, torch.float32))
            for w in self._own(indices)
        ]

    def _own(self, indices: Sequence[int]) -> list[torch.Tensor]:
        """Autograd does not see what is written to these, so a graph that is kept stays usable."""
        weights = self._replica.weights()
        return [local(weights[index]).data for index in indices]

    def _key_of(self, index: int) -> str:
        """Under Horovod, ranks may list the same weights in different orders."""
        return self._replica.describe(index).key

    def _sample(self) -> dict[int, torch.Tensor]:
        return dict(zip(self._followed, self._own(list(self._followed))))

    def _part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """It is a view if the tensor is contiguous."""
        size, inside = tensor.numel(), self.hosts.inside
        start, stop = (size * rank // inside.size for rank in (inside.rank, inside.rank + 1))
        return tensor.reshape(-1)[start:stop]

    def _make_account(self, specs: Sequence[TensorSpec]) -> Account:
        account, inside, group = Account(), self.hosts.inside.size, self._replica.group
        assert group.topology is not None
        ring = 2 * (group.size - 1) / group.size / link_sharers(group.topology, group.rank)
        account.tensors = {spec.key: TensorStats("", spec.nbytes * ring) for spec in specs}
        account.local_bytes = sum(spec.nbytes for spec in specs) * 2 * (inside - 1) / inside
        return account


def _trainable(weights: Sequence[torch.Tensor]) -> list[int]:
    """An optimizer moves a frozen weight too, for as long as that has a gradient."""
    return [i for i, w in enumerate(weights) if w.requires_grad or w.grad is not None]
