"""The tensors behind a collective, which both kinds of PyTorch group keep from step to step."""

from __future__ import annotations

import numpy as np
import torch

from ..kernels import Array
from ..kernels.arrays import Arrays
from .group import Collective

HOST = torch.device("cpu")


class Buffers:
    """Where a collective receives, on the device that the library wants its tensors on."""

    @classmethod
    def of(cls, collective: Collective, device: torch.device | None) -> Buffers:
        """Without a `device`, that is where the collective's data are."""
        buffers = collective.cache or cls(collective, device)
        if collective.lasting:
            collective.cache = buffers
        return buffers

    @torch.inference_mode(False)  # They outlast the caller's mode.
    def __init__(self, collective: Collective, device: torch.device | None) -> None:
        data, size = collective.data, collective.bytes_received
        self._numpy = isinstance(data, np.ndarray)
        self._home = HOST if self._numpy else data.device
        self._device = device or self._home
        if str(self._device) == "cpu":  # NumPy asks for huge pages, which are quicker to fill.
            self.received = torch.from_numpy(Arrays().empty(size, "uint8"))
        else:
            self.received = torch.empty(size, dtype=torch.uint8, device=self._device)

    def outgoing(self, data: Array) -> torch.Tensor:
        if self._numpy:  # The library only reads this, but torch warns of a read-only array.
            data = torch.from_numpy(np.require(data, requirements="W"))
        return data.to(self._device)

    def result(self) -> Array:
        received = self.received.to(self._home)
        return received.numpy() if self._numpy else received
