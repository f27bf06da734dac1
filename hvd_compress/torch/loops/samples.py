"""A few values of a model's weights and gradients, which show what a loop has done to them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from ...policies import updates
from ..work import local


class Sample:
    """Taking it does not wait for a device, but the first look at it does."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], means: Mapping[int, torch.Tensor] | None = None
    ) -> None:
        trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        self._chosen = {index: parameters[index] for index in updates.sampled(trainable)}
        self._weights = list(map(_values_of, self._chosen.values()))
        self._means = [_values_of(_dense(means[i])) for i in self._chosen] if means else []

    @functools.cached_property
    def weights(self) -> np.ndarray:
        return _read(self._weights)

    @functools.cached_property
    def means(self) -> np.ndarray:
        return _read(self._means)

    def change(self) -> np.ndarray:
        return updates.change(self.weights, _read(list(map(_values_of, self._chosen.values()))))

    def gradients(self, indices: Collection[int]) -> np.ndarray:
        """What is in the place of the means now, for these tensors. The others' values are NaN."""
        return _read(
            [
                _values_of(_dense(p.grad))
                if index in indices and p.grad is not None
                else torch.full(mean.shape, torch.nan, device=mean.device)
                for (index, p), mean in zip(self._chosen.items(), self._means)
            ]
        )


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
