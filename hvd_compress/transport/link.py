"""Times the slow link once, so that `stats()` can say what dense gradients would have cost.

The steps themselves cannot tell. Their messages are short, and overlap with the backward pass.
"""

from __future__ import annotations

import time

from ..kernels import Kernels
from .group import Collective, Group

_NAME = "hvd_compress.link"
_FIRST_BYTES, _LEAST_BYTES, _MOST_BYTES = 1 << 18, 1 << 20, 1 << 24
# A transfer that takes this long is not dominated by latency.
_LONG_SECONDS = 0.03


def measure(group: Group, kernels: Kernels, dense_bytes: int) -> float:
    """The bytes a second at which a ring of these ranks turns. It is equal on all of them."""
    most, size = min(max(dense_bytes, _LEAST_BYTES), _MOST_BYTES), _FIRST_BYTES
    while True:
        sends, receives = (
            [size * (rank == (group.rank + offset) % group.size) for rank in range(group.size)]
            for offset in (1, -1)
        )
        ring = Collective(group, "alltoall", _NAME, kernels.zeros(size, "uint8"), (sends, receives))
        _slowest(ring, kernels)  # This opens connections, touches the buffers and aligns the ranks.
        seconds = _slowest(ring, kernels)
        if seconds > _LONG_SECONDS or size >= most:
            return size / seconds
        size = min(4 * size, most)


def _slowest(collective: Collective, kernels: Kernels) -> float:
    group, started = collective.group, time.perf_counter()
    handle = group.start(collective)
    kernels.fetch(True, group.result(handle)[-1:])
    return float(max(group.gather_json(f"{_NAME}.seconds", time.perf_counter() - started)))
