"""What local steps need from a front end."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...state import TensorSpec
from ...transport.group import Group
from .hosts import Hosts


class Replica:
    """This rank's copy of a model, or its shard of one."""

    #: The ranks that hold the same weights.
    group: Group
    #: The number of the shard that they hold.
    shard = 0

    def weights(self) -> Sequence[torch.Tensor]:
        """All that may be trained. Later calls may add to the end."""
        raise NotImplementedError

    def describe(self, index: int) -> TensorSpec:
        """A weight's gradient, as dense training would send it."""
        raise NotImplementedError

    def find_hosts(self) -> Hosts:
        """It is called once, on all ranks."""
        raise NotImplementedError

    def after_connecting(self) -> None:
        """A new exchange has been made."""

    def buffers(self) -> Sequence[torch.Tensor]:
        """Other tensors that dense training keeps equal on all ranks."""
        return ()

    def broadcast(self, buffers: Sequence[torch.Tensor], source: int) -> None:
        raise NotImplementedError

    def after_meeting(self) -> None:
        """The weights have changed outside an optimizer's step."""
