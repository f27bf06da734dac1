"""Links of a chosen speed and latency, for ranks on this machine."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

from .errors import CommandError

LOOPBACK = "loopback"
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9}
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "µs": 10**6, "μs": 10**6}
_LONGEST_RTT = 2  # Seconds. The kernel gives up looking for a neighbour after three.


def name_of(typed: str) -> str:
    """One spelling for `250mbit`, `250 Mbit/s`, `250Mbps` and `250M`."""
    if (text := re.sub(r"\s", "", typed)).lower() == LOOPBACK:
        return LOOPBACK
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kmg])(bits?(/s)?|b/s|bps|be)?", text.lower())
    if not (match and float(match[1]) > 0) or re.search("B(/s|ps)", text):  # Those are bytes.
        raise ValueError(
            f"{typed!r} is not {LOOPBACK} or bits a second, such as 250mbit or 2.5gbit"
        )
    return f"{float(match[1]):g}{match[2]}bit"


def bits_a_second(link: str) -> int:
    """For each rank or, if they are laid out as hosts, for each host. It is 0 for no limit."""
    return 0 if link == LOOPBACK else round(float(link[:-4]) * _UNITS[link[-4]])


def rtt_seconds(typed: str) -> float:
    """A round trip such as `50ms`, `50 msec`, `0.05s` or `200us`. Only 0 needs no unit."""
    text = re.sub(r"(ec(ond)?s?)$", "", re.sub(r"\s", "", typed).lower())
    match = re.fullmatch(rf"(\d+\.?\d*|\.\d+)({'|'.join(_IN_A_SECOND)})?", text)
    if match and (match[2] or not float(match[1])):
        seconds = float(match[1]) / _IN_A_SECOND[match[2] or "s"]
        if seconds <= _LONGEST_RTT:
            return seconds
    raise ValueError(
        f"{typed!r} is not a time of at most {_LONGEST_RTT}s with its unit, such as 50ms or 200us"
    )


def prefix_for(link: str | None, ranks: int, env: dict[str, str]) -> list[str]:
    """A prefix that runs a command in a network namespace of its own.

    The namespace has no name, so the kernel removes it with its last process, even after a kill.
    """
    if link is None:
        return []
    set_up = "ip link set lo up"
    if rate := ranks * bits_a_second(link):  # The ranks share one device.
        set_up += f" && tc qdisc add dev lo root tbf rate {rate}bit burst 512kb latency 200ms"
    user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", "--net", *user, "sh", "-c", f'{set_up} && exec "$@"', "sh"]
    try:
        trial = subprocess.run([*prefix, "true"], env=env, capture_output=True, text=True)
        fault = trial.stderr.strip() or "no message" if trial.returncode else ""
    except OSError as error:
        fault = str(error)
    if fault and rate:
        raise CommandError(
            f"cannot make a link of {link} ({fault}). That needs root, and the packages iproute2 "
            "and util-linux. Use --links loopback, or a launcher on a real network."
        )
    return [] if fault else prefix


def bytes_sent() -> int:
    """What the operating system has sent on all devices of this namespace, headers included."""
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.partition(":")[2].split()[8]) for line in lines)
