"""Which ranks share a host, and so whether an exchange has two levels. It is all plain data."""

from __future__ import annotations

import dataclasses
import functools
import os
import socket
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_ONE_HOST = "all ranks are on one host"
_NO_HOST_SHARED = "each rank has a host of its own"
_GROUPS_WITHIN_HOSTS = " These figures count each group as a host."
_GROUPS_SPAN_HOSTS = (
    " Groups span hosts, so uncompressed gradients cross those hosts' links. These figures count "
    "each group as a host, and so leave that out."
)


def host_name() -> str:
    """The machine's name, with what `horovodrun` or `torchrun` calls it."""
    given = (os.environ.get(name, "") for name in ("HOROVOD_HOSTNAME", "GROUP_RANK"))
    return "/".join([socket.gethostname(), *given])


class Levels(NamedTuple):
    """What a state must know of the hosts that it was made on."""

    hosts: int
    #: The ranks of the largest host. Every host divides its sum by this.
    widest: int
    #: A checksum of which ranks share a host.
    mark: int

    def gain(self, ranks: int) -> float:
        """Turns the mean over the hosts into that over the ranks. It is 1 for equal hosts."""
        return self.hosts * self.widest / ranks


@dataclasses.dataclass(frozen=True)
class Topology:
    """A host is any set of ranks with fast links between them."""

    #: The rising ranks of each host.
    hosts: tuple[tuple[int, ...], ...]
    two_levels: bool = False
    #: For `stats()`: the layout, and why the exchange is flat if it is.
    note: str = ""

    @functools.cached_property
    def levels(self) -> Levels | None:
        mark = zlib.crc32(repr(self.hosts).encode())
        return Levels(len(self.hosts), max(map(len, self.hosts)), mark) if self.two_levels else None

    @functools.cached_property
    def columns(self) -> list[list[int]]:
        """For each part of a bucket, the rising ranks that code it: one on each host.

        The smallest host sets the number of parts, so a larger one has ranks that code nothing.
        """
        return [sorted(ranks) for ranks in zip(*self.hosts)]

    def host_of(self, rank: int) -> tuple[int, ...]:
        return next(host for host in self.hosts if rank in host)


def arrange(
    names: Sequence[Hashable], wanted: bool | int | str, elastic: bool, obstacle: str = ""
) -> Topology:
    """The topology for each rank's host name and the option `hierarchical`.

    An `obstacle` is a reason to stay flat whatever the hosts. An elastic job cannot choose its
    hosts, so it is never refused.
    """
    by_name: dict[Hashable, list[int]] = {}
    for rank, name in enumerate(names):
        by_name.setdefault(name, []).append(rank)
    hosts, noun = list(by_name.values()), "hosts"
    real, counted = tuple(map(tuple, hosts)), ""
    if sized := type(wanted) is int:
        hosts, noun = _cut(hosts, int(wanted)), "fast groups"
        if any(len({names[rank] for rank in group}) > 1 for group in hosts):
            counted = _GROUPS_SPAN_HOSTS
        elif len(hosts) > len(real):
            counted = _GROUPS_WITHIN_HOSTS
    sizes, fixed = list(map(len, hosts)), tuple(tuple(sorted(host)) for host in hosts)
    if len(hosts) == 1:
        why = f"hierarchical={wanted} puts all ranks in one group" if sized else _ONE_HOST
        asked = len(names) > 1 and wanted not in ("auto", False)
        return Topology(real, note=f"The exchange is flat: {why}." * asked)
    spread = f"{min(sizes)} to " * (min(sizes) < max(sizes)) + str(max(sizes))
    layout = f"{len(hosts)} {noun} of {spread} rank{'s' * (max(sizes) > 1)}"
    if wanted is False:
        why = "hierarchical=False"
    elif not (why := _NO_HOST_SHARED if max(sizes) == 1 else obstacle):
        return Topology(fixed, True, f"The exchange has two levels, on {layout}.{counted}")
    elif wanted is True and not elastic:
        raise ValueError(
            f"hierarchical=True cannot be met: {why}. Use hierarchical='auto' to stay flat"
            + (", or give the number of ranks in a fast group." if max(sizes) == 1 else ".")
        )
    return Topology(real, note=f"The exchange is flat, on {layout}: {why}.")


def _cut(hosts: list[list[int]], size: int) -> list[list[int]]:
    """Groups of `size` ranks. They span hosts only if no host has that many."""
    if size > max(map(len, hosts)):
        hosts = [[rank for host in hosts for rank in host]]
    return [host[at : at + size] for host in hosts for at in range(0, len(host), size)]
