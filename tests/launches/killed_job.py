"""Rank 1 dies within a step. Rank 0 outlasts the launcher's signal, to show what it gets."""

import os
import signal
import sys
from pathlib import Path

from horovod.common.exceptions import HorovodInternalError

from hvd_compress.exchange import Work
from tests.ranks.world import RANK, ROUTES
from tests.support import make, normal

signal.signal(signal.SIGTERM, signal.SIG_IGN)
route = next(iter(ROUTES.values()))
job = route(make("onebit", exchange="sharded"), {"w": (5000,)})
job.step({"w": normal(5000)})
if RANK == 1:
    Work.wait = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
try:
    for _ in range(2):  # The first may still get all that it needs.
        job.step({"w": normal(5000)})
except HorovodInternalError:
    Path(sys.argv[1]).touch()
os._exit(1)
