"""Before an engine's first exchange, ranks check that they will send the same things."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._version import __version__
from ..codecs import WIRE_VERSION
from ..feedback import TensorSpec
from ..kernels import Native
from ..state import Merge, in_place
from .buckets import Site, allreducing
from .plan import exact_reason
from .runtime import Runtime
from .transport import Transport

NAME = "hvd_compress.handshake"
STATE_DIFFERS = (
    "Each rank needs its own state of the same step: restore it with "
    "hvd_compress.load(compression, path) on all ranks, or load each rank's own state_dict."
)
_MERGE_CHUNK = 1 << 22


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def agree(
    runtime: Runtime,
    specs: Sequence[TensorSpec],
    transport: Transport,
    setting: Mapping[str, str],
    serial: int,
) -> tuple[list[str], int]:
    """Raise the same error on every rank, or give rank 0's order of the keys and a serial number
    that no rank has used. After an elastic resize this also merges the ranks' state.
    """
    facts: dict[str, Any] = {
        "the wire version": WIRE_VERSION,
        "the hvd_compress version": __version__,
        **setting,
        **{f"the option {k}": v for k, v in runtime.config.items() if k != "threads"},
    }
    for spec in specs:
        reason = exact_reason(spec, runtime.options)
        facts[f"the tensor {spec.key!r}"] = (
            f"{spec.dtype} {spec.shape}" + bool(reason) * f", {reason}"
        )
    keys = [spec.key for spec in specs]
    states = [runtime.store.tensors[key] for key in sorted(keys)]
    mine = all(state.belongs_to(transport.rank, transport.size) for state in states)
    summary = {
        "facts": digest(facts),
        "order": digest(keys),
        "steps": digest([[s.step for s in states], runtime.store.decisions]),
        "mine": mine,
        "serial": serial,
    }
    everyone = transport.gather_json(NAME, summary)

    def differ(field: str) -> bool:
        return any(other[field] != summary[field] for other in everyone)

    if differ("facts"):
        require_equal(transport.gather_json(f"{NAME}.facts", facts))
    if differ("order"):
        keys = transport.gather_json(f"{NAME}.order", keys)[0]
    if differ("steps") or not all(other["mine"] for other in everyone):
        _merge_state(runtime, keys, transport)
    return keys, max(other["serial"] for other in everyone)


def require_equal(facts: Sequence[Mapping[str, Any]]) -> None:
    """Name the first of each rank's facts that differ from rank 0's."""
    for rank, theirs in enumerate(facts):
        for name in {**facts[0], **theirs}:
            first, other = (str(side.get(name, "absent")) for side in (facts[0], theirs))
            if first != other:
                raise ValueError(
                    f"ranks disagree on {name}: {first} on rank 0, but {other} on rank {rank}. "
                    "Give every rank the same model, compressor options and hvd_compress release."
                )


def _merge_state(runtime: Runtime, keys: Sequence[str], transport: Transport) -> None:
    store = runtime.store
    everyone = transport.gather_json(f"{NAME}.state", [store.tensors[k].describe() for k in keys])
    merged = {}
    for key, described in zip(keys, zip(*everyone)):
        if in_place(described, transport.size):
            continue
        if not transport.elastic:
            held = "; ".join(
                f"rank {rank} has step {s['step']} of rank {s['rank']} of {s['ranks']}"
                if s["ranks"]
                else f"rank {rank} has none"
                for rank, s in enumerate(described[:4])
            )
            raise ValueError(f"ranks disagree on the state of {key!r}: {held}. {STATE_DIFFERS}")
        merge = Merge(described)
        sums = {
            name: _sum(transport, merge.share(transport.rank, store.tensors[key], name))
            for name in merge.lengths
        }
        merged[key] = merge.result(sums, transport.rank, transport.size)
    store.replace({**store.tensors, **merged}, decisions={})


def _sum(transport: Transport, values: np.ndarray) -> np.ndarray:
    site, total = Site(Native(), (), transport.rank, transport.size), np.empty_like(values)
    for at in range(0, len(values), _MERGE_CHUNK):
        chunk = values[at : at + _MERGE_CHUNK]
        route = allreducing(site, f"{NAME}.merge", chunk.nbytes, "float32")
        route.buffer[: chunk.nbytes] = chunk.view(np.uint8)
        rounds, received = route.run(), None
        try:
            while True:
                received = transport.run(rounds.send(received))
        except StopIteration as end:
            site.kernels.mean("float32", end.value, 0, total[at : at + _MERGE_CHUNK])
    return total * transport.size
