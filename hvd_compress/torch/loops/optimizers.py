"""The optimizers of one model: their settings, and the hooks by which they announce each step."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as add_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as add_pre_hook

from ...exchange import Runtime
from ...policies import rules
from . import gains

#: A parameter group's own value of the compressor's `weight_decay`.
DECAY_KEY = "compression_weight_decay"


class Listener(Protocol):
    def before_step(self, optimizer: Optimizer) -> None: ...

    def gains(self, optimizer: Optimizer) -> list[float]: ...

    def coding(self) -> AbstractContextManager[None]:
        """Counts time that dense training does not spend."""

    def after_step(self, optimizer: Optimizer) -> None: ...


# They are told in the order in which they came, since they may wait for other ranks.
_listeners: weakref.WeakKeyDictionary[Listener, None] = weakref.WeakKeyDictionary()


def listen(listener: Listener) -> None:
    """Tell it of every optimizer's steps in this process, for as long as it lives."""
    _add_hooks()
    _listeners[listener] = None


@functools.cache
def _add_hooks() -> None:
    add_pre_hook(_before_step)
    add_post_hook(_after_step)


class _Closure:
    """A user's closure, which announces the step once it has run."""

    def __init__(self, closure: Any, optimizer: Optimizer) -> None:
        self._closure, self._optimizer = closure, optimizer

    def __call__(self, *args: object, **kwargs: object) -> Any:
        loss = self._closure(*args, **kwargs)
        _announce(self._optimizer)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a closure, the gradients are there only once that has run. `args` begin with `self`."""
    closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
    if not (_listeners and callable(closure)) or isinstance(closure, torch.nn.Module):
        return _announce(optimizer)
    announcing = _Closure(closure, optimizer)
    if len(args) > 1:
        return (args[0], announcing, *args[2:]), kwargs
    return args, {**kwargs, "closure": announcing}


@torch.compiler.disable
def _announce(optimizer: Optimizer) -> None:
    """A group may have the weights of several models, and takes the largest of their gains."""
    for listener in (listeners := list(_listeners)):
        listener.before_step(optimizer)
    if listeners and not gains.applied(optimizer):  # A subclass announces through its base too.
        found = {listener: listener.gains(optimizer) for listener in listeners}
        timing = max(found, key=lambda listener: sum(found[listener])).coding
        gains.apply(optimizer, map(max, zip(*found.values())), timing)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *arguments: object) -> None:
    gains.undo(optimizer)
    for listener in list(_listeners):
        listener.after_step(optimizer)


def as_list(given: Any) -> list[Optimizer]:
    """What a user has passed as `optimizer`."""
    if given is None:
        return []
    listed = list(given) if isinstance(given, (list, tuple)) else [given]
    for optimizer in listed:
        if not hasattr(optimizer, "param_groups"):
            name = type(optimizer).__name__
            raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {name}")
    return listed


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def broadcasting_ranks(optimizer: Optimizer) -> int:
    """Among how many ranks its step broadcasts the weights, as ZeroRedundancyOptimizer's does."""
    sharded = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return int(vars(optimizer)["world_size"]) if isinstance(optimizer, sharded) else 1


def broadcasts_in_tree(optimizer: Optimizer) -> bool:
    """Whether such a broadcast goes through Gloo, whose tree ignores the hosts."""
    backends = torch.distributed.get_backend_config(vars(optimizer)["process_group"])
    return f"{next(weights_of(optimizer)).device.type}:gloo" in backends


def trains_any(optimizer: Optimizer, parameters: Iterable[torch.Tensor]) -> bool:
    return not set(map(id, parameters)).isdisjoint(map(id, weights_of(optimizer)))


def require_own(optimizers: Sequence[Optimizer], parameters: Sequence[torch.Tensor]) -> None:
    """Refuse another model's optimizers. One of master weights has another dtype or device."""
    theirs = [weight for optimizer in optimizers for weight in weights_of(optimizer)]
    alike = {(w.dtype, w.device) for w in theirs} == {(p.dtype, p.device) for p in parameters}
    if alike and not any(trains_any(optimizer, parameters) for optimizer in optimizers):
        raise ValueError(
            f"the {type(optimizers[0]).__name__} that was passed has none of this model's weights. "
            "Pass the model's own optimizer, or none: it is found when it steps."
        )


def _number(value: Any) -> float:
    """A setting, or the first of several. Other packages may keep anything under the same key."""
    if isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0:
        value = next(iter(value), None)
    return float(value) if hasattr(value, "__float__") else 0.0


class Optimizers:
    """It keeps none of them alive. Where two have a weight, the last to end a step counts.

    One that announces no steps is a wrapper, so it counts before those that do.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        #: For each setting, its last value by the weight's id, and under None the first group's.
        self._values: dict[str, dict[int | None, float]] = {}
        self._announcing: set[int] = set()
        self.any_seen = False

    def __contains__(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._known

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._known.values()))

    def add(self, optimizer: Optimizer, warn: bool, stepped: bool = False) -> None:
        """Refuse one that does not suit the compressor. Its settings may change in each step."""
        groups = optimizer.param_groups
        traits = rules.OptimizerTraits(
            momentum=max(_number(g.get("momentum")) or _number(g.get("betas")) for g in groups),
            weight_decay=max(_number(group.get("weight_decay")) for group in groups),
            adaptive=any("eps" in group for group in groups),
            takes_differences=isinstance(optimizer, torch.optim.LBFGS),
        )
        self._runtime.check_optimizer(traits, warn)
        if any(group.get("lr") is None for group in groups):
            rules.require_rate(self._runtime.options, type(optimizer).__name__, "use ef=True")
        if self._known.pop(id(optimizer), None) is None:  # A freed one may have had its id.
            self._announcing.discard(id(optimizer))
        if stepped:
            self._announcing.add(id(optimizer))
        self._known[id(optimizer)], self.any_seen = optimizer, True

    def setting(self, parameters: Sequence[torch.Tensor], key: str, default: float) -> list[float]:
        """A weight that no optimizer has had counts as the latest one's first group's."""
        values = self._values.setdefault(key, {None: default})
        for optimizer in sorted(self._known.values(), key=lambda o: id(o) not in self._announcing):
            for group in reversed(optimizer.param_groups):
                values[None] = value = float(group.get(key, default))
                values.update(dict.fromkeys(map(id, group["params"]), value))
        return list(map(values.get, map(id, parameters), [values[None]] * len(parameters)))
