"""Brings ranks that a signal has reached to the same point, without a collective."""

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
        store = self._store(f"{step}.{world._get_sequence_number_for_group()}")
        arrived, deadline = store.add("arrived", 1), time.monotonic() + _PATIENCE_SECONDS
        while arrived < world.size() and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.add("arrived", 0)
        # The first verdict holds for all, also for a rank that comes just too late.
        return store.compare_set("verdict", "", str(arrived >= world.size())) == b"True"

    def _store(self, topic: str) -> dist.Store:
        prefix = f"hvd_compress.{self._name}.{topic}"
        return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


class CommonStep(Rendezvous):
    """Finds a step that no rank has passed, once all have asked for one.

    No rank may wait, since another may be ahead and need it in a collective. So each goes on, and
    first raises a horizon to its next step. When the last has asked, the horizon is that step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._step = self._found = 0
        self._asked = self._counted = False
        self._due: int | None = None

    def ask(self) -> None:
        """Any thread may call it."""
        self._asked = True

    def end_step(self) -> bool:
        """True on all ranks at the same step. It sends nothing until this rank has asked."""
        self._step += 1
        if self._asked and self._due is None:
            store, horizon, following = self._store(str(self._found)), "", self._step + 1
            while not horizon or int(horizon) < following:
                horizon = store.compare_set("horizon", horizon, str(following)).decode()
            arrived, self._counted = store.add("arrived", int(not self._counted)), True
            if arrived == dist.get_world_size():
                self._due = int(store.compare_set("due", "", store.get("horizon").decode()))
        if self._step != self._due:
            return False
        self._found, self._asked, self._counted, self._due = self._step, False, False, None
        return True
