"""Starts local ranks under `horovodrun`, on a link of a chosen speed."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import hosts
from .errors import CommandError

#: Bits a second for each rank or, if they are laid out as hosts, for each host.
LINKS = {"loopback": 0, "100mbit": 10**8, "1gbit": 10**9, "10gbit": 10**10}
_RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def is_a_rank() -> bool:
    """Whether `horovodrun` or `mpirun` started this process."""
    return any(name in os.environ for name in _RANK_VARIABLES)


def run_ranks(
    ranks: int | hosts.Layout,
    arguments: Sequence[str],
    link: str | None = None,
    timeout: float | None = None,
    **how: Any,
) -> subprocess.CompletedProcess[str]:
    """Run `python arguments` on each rank. `how` is for `Popen`."""
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    )
    if not shutil.which("horovodrun", path=path):
        raise CommandError("Horovod is not installed. Run `hvd-compress install-horovod`.")
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PATH": path}
    if isinstance(ranks, hosts.Layout):
        command = hosts.command(ranks, arguments, bits_a_second=LINKS[link or "loopback"])
    else:
        command = ["horovodrun", "-np", str(ranks), "--start-timeout", "300", sys.executable]
        command = [*_on_link(link, ranks, env), *command, *arguments]
    with subprocess.Popen(command, env=env, text=True, **how) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            # `horovodrun` passes a request to end on to its ranks. Hosts end only with a kill.
            process.kill() if isinstance(ranks, hosts.Layout) else process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)


def _on_link(link: str | None, ranks: int, env: dict[str, str]) -> list[str]:
    """A prefix that runs a command in a network namespace of its own.

    The namespace has no name, so the kernel removes it with its last process, even after a kill.
    """
    if link is None:
        return []
    set_up = "ip link set lo up"
    if LINKS[link]:  # The ranks share one device.
        rate = ranks * LINKS[link]
        set_up += f" && tc qdisc add dev lo root tbf rate {rate}bit burst 512kb latency 200ms"
    user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", "--net", *user, "sh", "-c", f'{set_up} && exec "$@"', "sh"]
    try:
        trial = subprocess.run([*prefix, "true"], env=env, capture_output=True, text=True)
        fault = trial.stderr.strip() or "no message" if trial.returncode else ""
    except OSError as error:
        fault = str(error)
    if fault and LINKS[link]:
        raise CommandError(
            f"cannot make a link of {link} ({fault}). That needs root, and the packages iproute2 "
            "and util-linux. Use --links loopback, or run under horovodrun on a real network."
        )
    return [] if fault else prefix


def bytes_sent() -> int:
    """What the operating system has sent on all devices of this namespace, headers included."""
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.partition(":")[2].split()[8]) for line in lines)
