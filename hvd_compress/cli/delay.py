"""Links with latency, made in user space, since many kernels are built without `netem`."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time

# These are from linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x01, 0x02
_LARGEST_FRAME = 1 << 17


def connect(near: str, far: str, seconds: float) -> None:
    """Make two devices that act as a `veth` pair for as long as this process lives.

    What `near` sends reaches `far` that many seconds later. The way back takes no time.
    """
    ends = _tap(near), _tap(far)
    threading.Thread(target=_carry, args=(*ends, seconds), daemon=True).start()
    threading.Thread(target=_carry, args=(*reversed(ends), 0), daemon=True).start()


def _tap(name: str) -> int:
    """With its offloads, TCP hands over up to 64 kB at once, which keeps our work small."""
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH", name.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR)
    fcntl.ioctl(tap, _TUNSETIFF, request.ljust(40, b"\0"))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return tap


def _carry(source: int, sink: int, seconds: float) -> None:
    in_flight: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        patience = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        if select.select([source], [], [], patience)[0]:
            frame = os.read(source, _LARGEST_FRAME)
            in_flight.append((time.monotonic() + seconds, frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # A device that is not up yet drops the frame.
                os.write(sink, in_flight.popleft()[1])
