"""The PyTorch front ends: Horovod's optimizer, DistributedDataParallel, FSDP2 and `average`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .attach import attach
from .average import average
from .ddp import ddp_hook

if TYPE_CHECKING:
    from .horovod.compression import Compression

__all__ = ["Compression", "attach", "average", "ddp_hook"]


def __getattr__(name: str) -> Any:
    if name == "Compression":  # It needs Horovod, and the others do not.
        from .horovod.compression import Compression

        return Compression
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
