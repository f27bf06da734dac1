"""Finds out what a loop does with its means, since only what it applies may count.

When an optimizer steps, the gradients tell how much of the means is still there. Otherwise the loop
has applied them by hand, dropped them, or kept them to add more gradients, and the weights tell.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...exchange import Undecided, Work
from ...policies.updates import Vanished, is_multiple, norm_of
from .optimizers import weights_of
from .samples import Sample, Writes, is_blank, versions_of


@dataclasses.dataclass
class Delivery:
    """One step's means, from when the loop has them. Tensors go by their indices."""

    work: Work
    #: It is missing if an optimizer takes the means before the loop can touch them.
    sample: Sample | None
    versions: list[int]
    #: Those that an optimizer has come to, and those of which it has found the mean.
    offered: set[int] = dataclasses.field(default_factory=set)
    taken: set[int] = dataclasses.field(default_factory=set)
    #: Once an optimizer has stepped, the tensors of those that have not.
    awaited: set[int] | None = None
    #: The share of the means that is applied, without the loss scale.
    share: float = 1.0
    #: Whether all of their values were scaled alike.
    even: bool = False
    #: Whether a far larger gradient has counted before this one, and was never applied.
    mistaken: bool = False


class UpdateTracker:
    """Commits or aborts each step. Until then the step is among the compressor's `undecided`.

    `linear` says that the mean of equal tensors is that tensor.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], undecided: Undecided, in_place: bool, linear: bool
    ) -> None:
        self._parameters, self._undecided = parameters, undecided
        self._in_place, self._linear = in_place, linear
        #: Without an optimizer, a loop that has never moved its weights may want no update at all.
        self._has_optimizer = False
        #: The means that the gradients were last given, until their step has ended.
        self.delivery: Delivery | None = None
        self.vanished, self._writes = Vanished(), Writes()
        self._ever_taken: set[int] = set()
        self._masters: weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[int, torch.Tensor]]
        self._masters = weakref.WeakKeyDictionary()
        #: Whether no backward pass has reached the weights since the last means.
        self.fresh = False
        #: Whether the loop is adding to those means, and copies of them by index if they are lost.
        self._adds = self._hooked = False
        self.accumulated: dict[int, torch.Tensor] = {}
        self._lock = threading.Lock()  # Each device's backward pass has a thread.

    def track(
        self, work: Work, means: Mapping[int, torch.Tensor] | None, has_optimizer: bool
    ) -> None:
        """Without `means`, the caller itself ends the step next."""
        delivery = Delivery(work, None, [])
        if means is not None:
            delivery.sample = Sample(self._parameters, means)
            delivery.versions = versions_of(self._parameters)
            self._add_hooks()
        self.delivery, self._has_optimizer, self.fresh = delivery, has_optimizer, True
        self._undecided.add(work, self)

    def offer(self, indices: set[int]) -> float | None:
        """An optimizer is about to step on these. If it is the first, give the share they hold."""
        if (delivery := self.delivery) is None or not (new := indices - delivery.offered):
            return None
        delivery.offered |= new
        if (sample := delivery.sample) is None or delivery.work.ended:
            delivery.taken |= new
            return None
        given = new - delivery.work.undelivered
        gradients = {i: g for i in given if (g := self._parameters[i].grad) is not None}
        for index in self._writes.zeroed(gradients):
            del gradients[index]
        update = sample.gradients({index: self._parameters[index] for index in gradients})
        shown = np.isfinite(update)
        if not update[shown].any() and sample.means.any() and _all_blank(list(gradients.values())):
            return None
        if delivery.taken:
            delivery.taken |= gradients.keys()
            return None
        fit = self.vanished.learn(delivery.work.habits, update, sample.means)
        delivery.mistaken = fit.mistaken
        if not fit.has_latest:
            return None
        delivery.taken |= gradients.keys()
        delivery.share = _share(update, fit.total, delivery.work.loss_scale)
        delivery.even = is_multiple(update[shown], fit.total[shown])
        return delivery.share

    def offer_masters(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer of other weights is about to step. They may be these in a wider dtype."""
        if (delivery := self.delivery) is None or (sample := delivery.sample) is None:
            return
        if (masters := self._masters.get(optimizer)) is None:
            masters = self._masters[optimizer] = sample.masters(list(weights_of(optimizer)))
        if masters:
            update = sample.gradients(masters)
            delivery.share = _share(update, sample.means, delivery.work.loss_scale)

    def has_masters(self, optimizer: torch.optim.Optimizer) -> bool:
        return bool(self._masters.get(optimizer))

    def stepped(self, awaited: set[int]) -> None:
        """An optimizer has stepped. Other optimizers may yet take the `awaited` tensors."""
        if (delivery := self.delivery) is not None:
            delivery.awaited, delivery.work.habits.updates = awaited - delivery.offered, True
            if not delivery.awaited:
                self.conclude()
                self._release()

    def commit(self, tentative: bool = False) -> None:
        if delivery := self._release():
            delivery.work.commit(tentative)

    def abort(self) -> None:
        if delivery := self._release():
            delivery.work.abort()

    def conclude(self) -> None:
        """End the step now. Its means count unless the loop has dropped them."""
        if (delivery := self.delivery) is None:
            return
        self._undecided.pop(work := delivery.work, None)
        if work.ended:
            return
        expects_update = self._has_optimizer or work.habits.updates
        if delivery.awaited is not None:
            self._end_by_optimizers(delivery, delivery.awaited)
        elif (sample := delivery.sample) is None:
            work.commit()
        elif self.weights_moved():
            learn, change = self.vanished.learn_from_weights, sample.change()
            fit, share = learn(work.habits, work.norm, change, sample.means)
            delivery.mistaken = fit.mistaken
            if fit.has_latest:
                work.commit(share=min(share, delivery.share))
            else:
                work.abort()
        elif self.holds_means() or not sample.means.any():
            work.commit(tentative=True)
        elif self.vanished.add(work.habits, sample.means, work.norm, expects_update):
            work.commit(tentative=True)
            self._adds = bool(work.habits.sums)
        else:
            work.habits.drops = True
            work.abort()
        if delivery.mistaken:
            work.forget()

    def before_addition(self) -> None:
        """End the last step, since the gradients are about to get more or be exchanged again."""
        with self._lock:
            self.fresh = False
            if self.delivery is None:
                return
            keeps = self.keeps_means() and self._linear
            self.conclude()
            adds = keeps or self._adds
            self._release()
            self._adds = adds
            for index, p in enumerate(self._parameters) if keeps and self._in_place else ():
                if p.grad is not None:
                    self.accumulated[index] = p.grad.detach().to_dense().clone()

    def hand_over(self) -> tuple[bool, dict[int, torch.Tensor]]:
        """For the next step: whether it adds to the last one's means, and the copies of those."""
        self.conclude()
        found = self._adds, self.accumulated
        self._release()
        return found

    def holds_means(self) -> bool:
        """Whether the gradients may still be the means, clipped or not."""
        if self.delivery is None:
            return False
        # If all gradients went around the exchange, it has none to look at.
        return not (self._parameters and _all_blank([p.grad for p in self._parameters]))

    def keeps_means(self) -> bool:
        """Whether the means are still there, and have not been applied."""
        return self.delivery is not None and not self.weights_moved() and self.holds_means()

    def awaits_step(self) -> bool:
        """Whether no optimizer has taken the last means, and no backward pass has come since."""
        return self.fresh and self.delivery is not None

    def awaits_update(self) -> bool:
        if self.delivery is None:
            return False
        return (self._has_optimizer or self.delivery.work.habits.updates) and self.keeps_means()

    def weights_moved(self) -> bool:
        delivery = self.delivery
        if delivery is None or delivery.sample is None or delivery.awaited is not None:
            return True
        # A step at a learning rate of zero changes no value, but is counted as a write.
        written = not self._has_optimizer and delivery.versions != versions_of(self._parameters)
        moved = written or bool(delivery.sample.change().any())
        delivery.work.habits.updates |= moved
        return moved

    def _end_by_optimizers(self, delivery: Delivery, awaited: set[int]) -> None:
        """A tensor that no optimizer has may have been updated by hand, and so it counts."""
        work, dropped = delivery.work, delivery.offered - delivery.taken
        dropped |= {index for index in awaited if is_blank(self._parameters[index].grad)}
        self._ever_taken |= delivery.taken
        if dropped and not delivery.taken and dropped >= awaited:
            work.habits.drops = True
            work.abort()
        else:
            # A weight that is frozen, or is never used, has no residual to lose.
            lost = (self._parameters[index] for index in dropped & self._ever_taken)
            work.habits.drops |= any(parameter.requires_grad for parameter in lost)
            work.commit(share=delivery.share, dropped=dropped)

    def _release(self) -> Delivery | None:
        delivery, self.delivery, self._adds, self.accumulated = self.delivery, None, False, {}
        if delivery:
            self._undecided.pop(delivery.work, None)
        return delivery

    def _add_hooks(self) -> None:
        """These run before a gradient is added to, so the first sees all as they were left."""
        if self._hooked or not self._in_place:
            return
        self._hooked, reference = True, weakref.ref(self)

        @torch.utils.hooks.unserializable_hook
        def hook(gradient: torch.Tensor) -> None:
            if (tracker := reference()) and tracker.fresh and _accumulates():
                tracker.before_addition()

        for parameter in self._parameters:
            trainable = parameter.requires_grad
            handle = parameter.requires_grad_().register_hook(hook)  # It may be thawed later.
            parameter.requires_grad_(trainable)
            weakref.finalize(self, handle.remove)


def _share(update: np.ndarray, means: np.ndarray, loss_scale: float) -> float:
    shown = np.isfinite(update)
    size = norm_of(means[shown])
    return min(norm_of(update[shown]) / size * loss_scale, 1) if size else 1


def _all_blank(gradients: Sequence[torch.Tensor | None]) -> bool:
    present = [gradient for gradient in gradients if gradient is not None]
    return all(map(is_blank, sorted(present, key=torch.Tensor.numel)))


def _accumulates() -> bool:
    """A weight's hooks also run in `autograd.grad`, which leaves its gradient alone."""
    node = torch._C._current_autograd_node()
    try:
        return node is None or bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # This is its answer for a weight in `autograd.grad`.
        return False
