"""Starts local ranks under `horovodrun` or `torchrun`, on a link of a chosen speed."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..kernels import default_threads
from . import hosts, links
from .errors import CommandError

_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")
_TORCHRUN = (
    "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint localhost:0 "
    "--local-addr localhost --nproc-per-node"
)


def is_a_rank() -> bool:
    """Whether `horovodrun`, `mpirun` or `torchrun` started this process."""
    return under_torchrun() or any(name in os.environ for name in _RANK_VARIABLES)


def under_torchrun() -> bool:
    return all(name in os.environ for name in _TORCH_VARIABLES)


def run_ranks(
    ranks: int | hosts.Layout,
    arguments: Sequence[str],
    link: str | None = None,
    timeout: float | None = None,
    horovod: bool = True,
    rtt: float = 0,
    **how: Any,
) -> subprocess.CompletedProcess[str]:
    """Run `python arguments` on each rank. `rtt` is for hosts, and `how` for `Popen`."""
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    )
    if horovod and not shutil.which("horovodrun", path=path):
        raise CommandError("Horovod is not installed. Run `hvd-compress install-horovod`.")
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PATH": path}
    if isinstance(ranks, hosts.Layout):
        launcher = "horovodrun" if horovod else "torch"
        rate = links.bits_a_second(link or "loopback")
        command = hosts.command(ranks, arguments, launcher, rate, rtt=rtt)
        # Each host would take all the machine's cores for its own.
        env.setdefault("OMP_NUM_THREADS", str(default_threads(len(ranks.hosts))))
    else:
        command = ["horovodrun", "-np", str(ranks), "--start-timeout", "300", sys.executable]
        if not horovod:
            command = [sys.executable, *_TORCHRUN.split(), str(ranks)]
            env.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            # Or torchrun would give each rank one thread.
            env.setdefault("OMP_NUM_THREADS", str(default_threads(ranks)))
        command = [*links.prefix_for(link, ranks, env), *command, *arguments]
    with subprocess.Popen(command, env=env, text=True, **how) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            # Launchers pass a request to end on to their ranks. Hosts end only with a kill.
            process.kill() if isinstance(ranks, hosts.Layout) else process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)
