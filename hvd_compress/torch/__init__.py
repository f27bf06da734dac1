"""The PyTorch front ends: Horovod's optimizer, and a hook for DistributedDataParallel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .ddp import ddp_hook

if TYPE_CHECKING:
    from .compression import Compression

__all__ = ["Compression", "ddp_hook"]


def __getattr__(name: str) -> Any:
    if name == "Compression":  # It needs Horovod, and `ddp_hook` does not.
        from .compression import Compression

        return Compression
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
