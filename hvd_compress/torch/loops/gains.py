"""Gives an adaptive optimizer dense training's steps, though noise has raised its gradients.

For the length of one step, a group's gradients and weight decay are divided by the gain, and its
learning rate is multiplied by it. Under SGD those would cancel. An optimizer that divides by the
gradients' size finds them as large as exact ones, so its state means what it would without coding.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ...policies import noise
from ..work import local

# Each of these settings is multiplied by the gain to this power.
_POWERS = {"lr": 1, "weight_decay": -1}
#: Counts the time within it as coding.
Timing = Callable[[], AbstractContextManager[None]]


class _Change(NamedTuple):
    group: dict[str, Any]
    gain: float
    #: By key, the group's own value and the one that stands in for it.
    settings: dict[str, tuple[Any, Any]]
    #: By address.
    gradients: dict[int, torch.Tensor]
    timing: Timing


_changes: weakref.WeakKeyDictionary[Optimizer, list[_Change]] = weakref.WeakKeyDictionary()
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def adaptive_groups(optimizer: Optimizer) -> Iterator[bool]:
    """For each group, whether it has a rate, and divides each value by its own size."""
    normalises = noise.normalises(optimizer)
    for group in optimizer.param_groups:
        # Some optimizers give Muon a few groups, and Adam the others.
        is_muon = group.get("use_muon", normalises or "ns_steps" in group)
        # Prodigy and D-Adaptation find their own rate, and refuse groups with unequal ones.
        finds_rate = "d" in group and "k" in group
        yield "eps" in group and group.get("lr") is not None and not (is_muon or finds_rate)


def applied(optimizer: Optimizer) -> bool:
    return optimizer in _changes


def has_divided(gradient: torch.Tensor) -> bool:
    """Whether a step has it now, so that its norm is about the exact mean's already."""
    return any(_values(gradient).data_ptr() in change.gradients for change in _all_changes())


def apply(optimizer: Optimizer, gains: Iterable[float], timing: Timing) -> None:
    """A wrapper that is stepping may have changed the same groups, or copied its rates to these."""
    outer = _all_changes()
    rates = {id(change.settings["lr"][1]): change.gain for change in outer if change.settings}
    divided = {address for change in outer for address in change.gradients}
    for group, gain in zip(optimizer.param_groups, gains):
        if (inherited := rates.get(id(group.get("lr")))) is None and gain == 1:
            continue
        keys = [] if inherited else [key for key in _POWERS if group.get(key) is not None]
        settings = {key: (group[key], group[key] * gain ** _POWERS[key]) for key in keys}
        values = (_values(w.grad) for w in group["params"] if w.grad is not None)
        gradients = {at: own for own in values if (at := own.data_ptr()) not in divided}
        change = _Change(group, inherited or gain, settings, gradients, timing)
        _changes.setdefault(optimizer, []).append(change)
        if optimizer not in _hooked:
            _hooked.add(optimizer)
            optimizer.register_state_dict_post_hook(_store_own_settings)
        group.update({key: ours for key, (_, ours) in settings.items()})
        _multiply(change, 1 / change.gain)


def undo(optimizer: Optimizer) -> None:
    for change in _changes.pop(optimizer, ()):
        _restore_settings(change)
        _multiply(change, change.gain)


def abandon() -> None:
    """When new gradients come, after a step that has raised an error before it could be undone."""
    while _changes:
        for change in _changes.popitem()[1]:
            _restore_settings(change)


def _all_changes() -> list[_Change]:
    return [change for changes in _changes.values() for change in changes]


def _store_own_settings(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """For a checkpoint that is made within a step, or after one that has failed."""
    for change in _changes.get(optimizer, ()):
        for group, stored in zip(optimizer.param_groups, state["param_groups"]):
            if group is change.group:
                _restore_settings(change._replace(group=stored))


def _restore_settings(change: _Change) -> None:
    """A value that the step itself has set may follow from ours, and so loses the gain too."""
    group = change.group
    for key, (own, ours) in change.settings.items():
        known = group[key] is ours or group[key] is own
        group[key] = own if known else group[key] / change.gain ** _POWERS[key]


def _values(gradient: torch.Tensor) -> torch.Tensor:
    """Writes to these do not count as the user's changes to a gradient."""
    return (gradient._values() if gradient.is_sparse else local(gradient)).data


def _multiply(change: _Change, factor: float) -> None:
    if change.gradients:
        with change.timing():
            torch._foreach_mul_(list(change.gradients.values()), factor)
