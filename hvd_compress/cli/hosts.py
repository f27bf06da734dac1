"""Runs ranks on hosts that are made of namespaces of this machine, for tests and benchmarks.

Each host has a name, a /dev/shm and one link, `eth0`, to a bridge. Launchers start on the bridge,
and find an `ssh` that enters a host. No namespace has a name and all processes share one of their
own, so the kernel removes everything when the launch ends or is killed.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from . import delay
from .errors import CommandError

DEVICE = "eth0"
LAUNCHERS = ("horovodrun", "mpirun", "torch", "none")
_NETWORK, _MOST_HOSTS = "10.213.0", 250
_TOOLS = ["/usr/sbin", "/sbin"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The number of each rank's host. Host 0 is called `host0`."""

    hosts: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Layout:
        """`2x4` is 2 hosts of 4 ranks, `3+1` gives each host's ranks, and `0,1,0,1` each rank's
        host.
        """
        plain = re.sub(r"\s", "", text.lower())
        hosts: list[int] = []
        if match := re.fullmatch(r"(\d{1,3})x([1-9]\d{0,2})", plain):
            hosts = sorted(list(range(int(match[1]))) * int(match[2]))
        elif re.fullmatch(r"[1-9]\d{0,2}(\+[1-9]\d{0,2})+", plain):
            hosts = [h for h, size in enumerate(plain.split("+")) for _ in range(int(size))]
        elif re.fullmatch(r"\d+(,\d+)+", plain):
            hosts = list(map(int, plain.split(",")))
        if not hosts or max(hosts) >= min(len(set(hosts)), _MOST_HOSTS):
            raise ValueError(
                f"{text!r} is not a layout such as 2x4 (2 hosts of 4 ranks), 3+1 (each host's "
                "ranks) or 0,1,0,1 (each rank's host)"
            )
        return cls(tuple(hosts))

    def __str__(self) -> str:
        sizes = self.sizes
        if not self.in_blocks:
            return ",".join(map(str, self.hosts))
        return f"{len(sizes)}x{sizes[0]}" if len(set(sizes)) == 1 else "+".join(map(str, sizes))

    @property
    def sizes(self) -> list[int]:
        return [self.hosts.count(host) for host in range(max(self.hosts) + 1)]

    @property
    def in_blocks(self) -> bool:
        """Whether each host's ranks follow one another, as `horovodrun` numbers them."""
        return list(self.hosts) == sorted(self.hosts)

    def mesh(self) -> list[list[int]]:
        """Each host's ranks, as the rows of a device mesh."""
        if len(set(self.sizes)) > 1:
            raise CommandError(f"FSDP2 needs hosts of one size, such as 2x4, and not {self}")
        ranks = range(len(self.hosts))
        return [[r for r in ranks if self.hosts[r] == host] for host in range(len(self.sizes))]


def command(
    layout: Layout,
    arguments: Sequence[object],
    launcher: str = "horovodrun",
    bits_a_second: int = 0,
    python: object = sys.executable,
    rtt: float = 0,
) -> list[str]:
    """A command that runs `python arguments` on each rank, and fails if one of them does.

    "horovodrun" uses Gloo, "mpirun" is the MPICH beside `python`, and "torch" gives each rank the
    variables that `torchrun` does. With "none", `arguments` is a launcher's whole command. Each
    host sends at most `bits_a_second`, unless that is 0. A round trip between two hosts takes `rtt`
    seconds.
    """
    if launcher not in LAUNCHERS:
        raise ValueError(f"the launcher must be one of {', '.join(LAUNCHERS)}, not {launcher!r}")
    if launcher == "horovodrun" and not layout.in_blocks:
        raise CommandError("horovodrun numbers ranks host by host; give a layout such as 2x4")
    user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["setpriv", "--pdeathsig", "KILL"]  # The hosts end if their caller is killed.
    prefix += ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    trial = f"ip link add {DEVICE} type bridge" + (" && ip tuntap add mode tap" if rtt else "")
    try:
        done = subprocess.run(
            [*prefix, "sh", "-c", trial], env=_with_path(), capture_output=True, text=True
        )
        fault = done.stderr.strip() or "no message" if done.returncode else ""
    except OSError as error:
        fault = str(error)
    if fault:
        raise CommandError(
            f"cannot make hosts of namespaces ({fault}). That needs root, the packages iproute2 "
            "and util-linux, and for latency /dev/net/tun. Or run under horovodrun on real hosts."
        )
    job = [layout.hosts, list(map(str, arguments)), launcher, bits_a_second, rtt, str(python)]
    return [*prefix, sys.executable, "-c", f"import {__name__} as h; h._main()", json.dumps(job)]


def link_bytes() -> int:
    """On a rank: what its host has sent to other hosts so far, headers included."""
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    devices = (line.partition(":") for line in lines)
    return sum(int(counts.split()[8]) for name, _, counts in devices if name.strip() != "lo")


def _with_path(*first: object) -> dict[str, str]:
    folders = [*map(str, first), os.environ.get("PATH", ""), *_TOOLS]
    return {**os.environ, "PATH": os.pathsep.join(folders)}


def _shell(*lines: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, "sh", "-ec", "\n".join(lines)], env=_with_path(), check=True)


def _make_host(number: int, bits_a_second: int, rtt: float) -> list[str]:
    """Gives the prefix that runs a command on the new host."""
    keeper = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec sleep infinity"]
    process = subprocess.Popen(keeper, stdout=subprocess.PIPE)
    assert process.stdout is not None
    process.stdout.readline()  # The namespaces exist from here on.
    enter = ["nsenter", f"--target={process.pid}", "--net", "--uts", "--mount", "--wd"]
    port = f"port{number}"
    if rtt:
        delay.connect("new", port, rtt / 2)
        _shell(*(f"ip link set {end} txqueuelen 10000" for end in ("new", port)))
    else:
        _shell(f"ip link add {port} type veth peer name new")
    _shell(
        f"ip link set new netns {process.pid} name {DEVICE}",
        f"ip link set {port} master {DEVICE} up",
    )
    shaping = f"tc qdisc add dev {DEVICE} root tbf rate {bits_a_second}bit"
    _shell(
        f"hostname host{number}",
        "mount -t tmpfs shm /dev/shm",
        "ip link set lo up",
        f"ip address add {_NETWORK}.{number + 1}/24 dev {DEVICE}",
        f"ip link set {DEVICE} up",
        f"{shaping} burst 256kb latency 400ms" if bits_a_second else "",
        prefix=enter,
    )
    return enter


def _make_hosts(count: int, bits_a_second: int, rtt: float, folder: Path) -> list[list[str]]:
    """Gives each host's prefix, and puts an `ssh` that uses them in `folder`."""
    names = [f"{_NETWORK}.{number + 1} host{number}" for number in range(count)]
    bridge = f"{_NETWORK}.254"
    lines = ["127.0.0.1 localhost", f"{bridge} {os.uname().nodename}", *names]
    lines += [f"::ffff:{line}" for line in names] + [""]  # PyTorch looks its peers up in this form.
    (folder / "hosts").write_text("\n".join(lines))
    _shell(
        f"mount --bind {shlex.quote(str(folder / 'hosts'))} /etc/hosts",
        "ip link set lo up",
        f"ip link add {DEVICE} address 02:00:00:00:00:fe type bridge",
        f"ip address add {bridge}/24 dev {DEVICE}",
        f"ip link set {DEVICE} up",
    )
    prefixes = [_make_host(number, bits_a_second, rtt) for number in range(count)]
    # Options may stand on either side of the host's name. The first other word begins the command.
    script = [
        "#!/bin/sh",
        'while [ $# -gt 0 ]; do case "$1" in',
        *(f"  host{n}) enter={shlex.quote(' '.join(words))};;" for n, words in enumerate(prefixes)),
        "  -[oip]) shift;;",
        "  -*) ;;",
        '  *) [ -n "$enter" ] && exec $enter sh -c "$*"; break;;',
        "esac; shift; done",
    ]
    (folder / "ssh").write_text("\n".join([*script, "exit 255", ""]))
    (folder / "ssh").chmod(0o755)
    return prefixes


def _torch_variables(layout: Layout, rank: int) -> dict[str, str]:
    host = layout.hosts[rank]
    variables = {
        "RANK": rank,
        "WORLD_SIZE": len(layout.hosts),
        "LOCAL_RANK": layout.hosts[:rank].count(host),
        "LOCAL_WORLD_SIZE": layout.sizes[host],
        "GROUP_RANK": host,
        "MASTER_ADDR": f"host{layout.hosts[0]}",
        "MASTER_PORT": 29500,
    }
    return {name: str(value) for name, value in variables.items()}


def _wait(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    """The first failure's status, or 0 once all have ended."""
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses) or None not in statuses:
            return next(filter(None, statuses), 0)
        time.sleep(0.05)


def _launch(
    hosts: Sequence[int],
    arguments: list[str],
    launcher: str,
    bits_a_second: int,
    rtt: float,
    python: str,
) -> int:
    """This is the first process of its namespace, so all others end with it."""
    layout, tools = Layout(tuple(hosts)), Path(python).parent
    with tempfile.TemporaryDirectory(prefix="hvd-compress-hosts-") as name:
        prefixes = _make_hosts(len(layout.sizes), bits_a_second, rtt, Path(name))
        env = {**_with_path(name, tools), "GLOO_SOCKET_IFNAME": DEVICE}
        program = [python, *arguments]
        if launcher == "torch":
            return _wait(
                [
                    subprocess.Popen(prefixes[h] + program, env=env | _torch_variables(layout, r))
                    for r, h in enumerate(hosts)
                ]
            )
        if launcher == "horovodrun":
            slots = ",".join(f"host{host}:{size}" for host, size in enumerate(layout.sizes))
            options = f"--gloo --disable-cache --start-timeout 300 --network-interfaces {DEVICE}"
            arguments = [launcher, "-np", str(len(hosts)), "-H", slots, *options.split(), *program]
        elif launcher == "mpirun":
            slots = ",".join(f"host{host}:1" for host in hosts)
            options = f"-np {len(hosts)} -hosts {slots} -launcher ssh -launcher-exec"
            arguments = [launcher, *options.split(), f"{name}/ssh", *program]
            env["UCX_TLS"] = "tcp,self"  # It would find that the hosts share their memory.
        return _wait([subprocess.Popen(arguments, env=env)])


def _main() -> None:
    if os.getpid() != 1:  # Elsewhere it would change the machine's own network.
        sys.exit("this runs only in the namespaces that hosts.command() makes")
    sys.exit(_launch(*json.loads(sys.argv[1])))
