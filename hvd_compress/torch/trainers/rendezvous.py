"""Finds out, without a collective, whether all ranks have broken off at the same point."""

from __future__ import annotations

import time
import uuid
from typing import Any

import torch.distributed as dist

from ...transport.torch_distributed import connect

_PATIENCE_SECONDS = 3.0


class Rendezvous:
    """Make it on all ranks. A restarted job may have its predecessor's store, but not this name."""

    def __init__(self) -> None:
        self._name = connect().gather_json(__name__, uuid.uuid4().hex)[0]

    def is_complete(self, step: int = 0) -> bool:
        """True on all ranks if all come soon, at this step and after as many collectives."""
        world: Any = dist.distributed_c10d._get_default_group()
        prefix = f"hvd_compress.{self._name}.{step}.{world._get_sequence_number_for_group()}"
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        arrived, deadline = store.add("arrived", 1), time.monotonic() + _PATIENCE_SECONDS
        while arrived < world.size() and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.add("arrived", 0)
        # The first verdict holds for all, also for a rank that comes just too late.
        return store.compare_set("verdict", "", str(arrived >= world.size())) == b"True"
