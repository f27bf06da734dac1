"""The tensors behind a collective, which both kinds of PyTorch group keep from step to step."""

from __future__ import annotations

import numpy as np
import torch

from ..kernels import Array
from ..kernels.arrays import Arrays
from .group import Collective

HOST = torch.device("cpu")


class Buffers:
    """What to send and where to receive, on the device that the library wants them on."""

    @torch.inference_mode(False)  # They outlast the caller's mode.
    def __init__(self, collective: Collective, device: torch.device | None) -> None:
        data = collective.data
        self._numpy = isinstance(data, np.ndarray)
        # Horovod only reads this, but torch warns of a read-only array.
        self._data: torch.Tensor = (
            torch.from_numpy(np.require(data, requirements="W")) if self._numpy else data
        )
        self._device = device or self._data.device
        if collective.splits:
            size = sum(collective.splits[1])
        else:
            size = len(data) * (collective.group.size if collective.kind == "allgather" else 1)
        if str(self._device) == "cpu":  # NumPy asks for huge pages, which are quicker to fill.
            self.received = torch.from_numpy(Arrays().empty(size, "uint8"))
        else:
            self.received = torch.empty(size, dtype=torch.uint8, device=self._device)

    def outgoing(self) -> torch.Tensor:
        return self._data.to(self._device)

    def result(self) -> Array:
        received = self.received.to(self._data.device)
        return received.numpy() if self._numpy else received
