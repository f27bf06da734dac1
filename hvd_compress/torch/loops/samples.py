"""A few values of a model's weights and gradients, which show what a loop has done to them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from ...exchange import Exchange
from ...policies import updates
from ...state import Store
from ..work import local

_MOST_UNREAD = 64


class Sample:
    """Taking it does not wait for a device, but the first look at it does."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], means: Mapping[int, torch.Tensor] | None = None
    ) -> None:
        trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        self.chosen = {index: parameters[index] for index in updates.sampled(trainable)}
        self._weights = list(map(_values_of, self.chosen.values()))
        self._means = [_values_of(_dense(means[i])) for i in self.chosen] if means else []

    @functools.cached_property
    def weights(self) -> np.ndarray:
        return _read(self._weights)

    @functools.cached_property
    def means(self) -> np.ndarray:
        return _read(self._means)

    def change(self) -> np.ndarray:
        return updates.change(self.weights, _read(list(map(_values_of, self.chosen.values()))))

    def gradients(self, indices: Collection[int]) -> np.ndarray:
        """What is in the place of the means now, for these tensors. The others' values are NaN."""
        parts = [
            _values_of(_dense(p.grad))
            if index in indices and p.grad is not None
            else torch.full_like(mean, torch.nan)
            for (index, p), mean in zip(self.chosen.items(), self._means)
        ]
        self.means, values = np.split(_read(self._means + parts), 2)  # One wait serves both.
        return values


class Restores:
    """Tells when the weights have gone back to those of an earlier step.

    A device is not waited for within a backward pass, unless the weights have been written to
    since the optimizer's step. Until then their samples stay there.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._trails = store, store.trails
        self._unread: list[tuple[tuple[str, ...], Sample]] = []
        self._versions: list[int] = []

    def note_update(self, parameters: Sequence[torch.Tensor]) -> None:
        self._versions = versions_of(parameters)

    def found(self, exchange: Exchange, parameters: Sequence[torch.Tensor]) -> bool:
        """Call it before each step."""
        if self._trails is not self._store.trails:
            self._trails, self._unread, self._versions = self._store.trails, [], []
        sample = Sample(parameters)
        self._unread.append((tuple(exchange.specs[index].key for index in sample.chosen), sample))
        quiet = exchange.kernels.place != "host" and self._versions == versions_of(parameters)
        if quiet and len(self._unread) < _MOST_UNREAD:
            return False
        unread, self._unread = self._unread, []
        return [self._trails.returns(keys, each.weights) for keys, each in unread][-1]


def versions_of(parameters: Sequence[torch.Tensor]) -> list[int]:
    """How often each has been written to, other than through `.data`."""
    return [parameter._version for parameter in parameters]


def is_blank(gradient: torch.Tensor | None) -> bool:
    """A few values answer for most gradients, which spares `any` its copy of the whole."""
    return gradient is None or not (_values_of(gradient).any() or local(gradient).any())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def _read(parts: list[torch.Tensor]) -> np.ndarray:
    if not parts:
        return np.zeros(0)
    device = parts[0].device
    with torch.autocast("cpu", enabled=False):  # It would refuse to join float16 and float32.
        return torch.cat([part.to(device) for part in parts]).cpu().double().numpy()


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor._values() if tensor.is_sparse else local(tensor)
    return values.take(_positions(values.numel(), values.device))


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(updates.positions(size)).to(device)
