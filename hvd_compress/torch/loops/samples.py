"""A few values of a model's weights and gradients, which show what a loop has done to them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...policies import updates
from ...state import marks
from ..work import local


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

    def masters(self, candidates: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """By index, those of which the sampled weights are rounded copies."""
        return {
            index: other
            for (index, weight), own in zip(self.chosen.items(), self._weights)
            for other in candidates
            if other.shape == weight.shape
            and (other.dtype, other.device) != (own.dtype, own.device)
            if own.equal(_values_of(other).to(own)) and own.any()
        }

    def gradients(self, weights: Mapping[int, torch.Tensor]) -> np.ndarray:
        """What these have in the place of the means now. The other tensors' values are NaN."""
        parts = [
            torch.full_like(mean, torch.nan)
            if index not in weights or (gradient := weights[index].grad) is None
            else _values_of(_dense(gradient))
            for index, mean in zip(self.chosen, self._means)
        ]
        self.means, values = np.split(_read(self._means + parts), 2)  # One wait serves both.
        return values


class Writes:
    """Finds gradients that a loop has zeroed apart from the rest, by their counts of writes."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def zeroed(self, gradients: Mapping[int, torch.Tensor]) -> list[int]:
        """Views of DDP's buckets share their counts, so they are left out."""
        own = {i: g for i, g in gradients.items() if g._base is None and not g.is_sparse}
        before = {i: count for i, (tensor, count) in self._last.items() if tensor() is own.get(i)}
        self._last.update({i: (weakref.ref(g), g._version) for i, g in own.items()})
        writes = {i: self._last[i][1] - before.get(i, 0) for i in own}
        if len(set(writes.values())) < 2:
            return []
        norms = torch._foreach_norm(list(map(local, own.values())), 1)
        found = _read([norm.reshape(1) for norm in norms])
        return [index for index, norm in zip(own, found) if norm == 0]


def mark_of(weight: Any) -> str:
    """It takes a parameter, or FSDP's shard of one."""
    values = local(weight if torch.is_tensor(weight) else weight.parameter)
    if values.is_meta:
        return ""
    places = torch.from_numpy(marks.positions(values.numel())).to(values.device)
    total = values.float().view(torch.int32).sum(dtype=torch.int32)
    return marks.digest(_read([values.take(places)]), int(total))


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
