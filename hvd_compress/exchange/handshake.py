"""Before an exchange's first step, ranks check that they will send the same things."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._version import __version__
from ..kernels import Native
from ..reducers import Allreduce
from ..state import Merge, TensorSpec, TensorState, in_place
from ..transport.agreement import digest, require_equal
from ..transport.group import Group, complete
from .runtime import Runtime

# Ranks compare this before they exchange. Raise it when any payload or message changes.
WIRE_VERSION = 10
NAME = "hvd_compress.handshake"
STATE_DIFFERS = (
    "Each rank needs its own state of the same step: restore it with "
    "hvd_compress.load(compression, path) on all ranks, or load each rank's own state_dict. Give "
    "torch.distributed.checkpoint the compressor itself, and not its state_dict."
)
_MERGE_CHUNK = 1 << 22


def facts_of(runtime: Runtime) -> dict[str, object]:
    """What must be equal on all ranks, whatever their tensors."""
    options = {f"the option {k}": v for k, v in runtime.config.items() if k != "threads"}
    return {"the wire version": WIRE_VERSION, "the hvd_compress version": __version__, **options}


def agree(
    runtime: Runtime,
    specs: Sequence[TensorSpec],
    reasons: Sequence[str | None],
    group: Group,
    setting: Mapping[str, str],
    serial: int,
) -> tuple[list[str], int, list[str]]:
    """Raise the same error on every rank, or give rank 0's order of the keys, a serial number
    that no rank has used, and each rank's host. After an elastic resize this also merges the
    ranks' state.
    """
    facts = {**facts_of(runtime), **setting}
    facts.update({f"the tensor {spec.key!r}": f"{spec.dtype} {spec.shape}" for spec in specs})
    # These come last, since one tensor that differs may change how the others are sent.
    facts.update({f"how {s.key!r} is sent": why or "coded" for s, why in zip(specs, reasons)})
    keys = [spec.key for spec in specs]
    states = [runtime.store.tensors[key] for key in sorted(keys)]
    mine = all(not s.ranks or (s.rank, s.ranks) == (group.rank, group.size) for s in states)
    link = runtime.ledger.link
    summary = {
        "facts": digest(facts),
        "order": digest(keys),
        "steps": digest([[s.step for s in states], runtime.store.decisions]),
        "learnt": runtime.store.learnt_digest(keys),
        "mine": mine,
        "serial": serial,
        "host": digest(group.host()),
        "link": digest(link),
    }
    everyone = group.gather_json(NAME, summary)

    def differ(field: str) -> bool:
        return any(other[field] != summary[field] for other in everyone)

    if differ("facts"):
        require_equal(group, facts)
    if differ("order"):
        keys = group.gather_json(f"{NAME}.order", keys)[0]
    if differ("steps") or not all(other["mine"] for other in everyone):
        _merge_state(runtime, keys, group, (group.rank, group.size))
    if differ("learnt"):
        runtime.store.unlearn(keys)
    if differ("link") or (link and link.ranks != group.size):
        runtime.ledger.link = None
    hosts = [other["host"] for other in everyone]
    return keys, max(other["serial"] for other in everyone), hosts


def pool_state(runtime: Runtime, group: Group) -> None:
    """Before ranks leave: give each the state of the whole job, as if it had been one rank."""
    held = group.gather_json(f"{NAME}.keys", list(runtime.store.tensors))
    _merge_state(runtime, sorted(set(held[0]).intersection(*held)), group, (0, 1))


def _merge_state(
    runtime: Runtime, keys: Sequence[str], group: Group, owner: tuple[int, int]
) -> None:
    """`owner` is the rank that this one's state will be for, and among how many."""
    store = runtime.store
    everyone = group.gather_json(f"{NAME}.state", [store.tensors[k].describe() for k in keys])
    merged = {}
    for key, described in zip(keys, zip(*everyone)):
        if owner[1] == group.size and in_place(described, group.size):
            continue
        if not group.elastic:
            held = "; ".join(
                f"rank {rank} has step {s['step']} of rank {s['rank']} of {s['ranks']}"
                if s["ranks"]
                else f"rank {rank} has none"
                for rank, s in enumerate(described[:4])
            )
            raise ValueError(f"ranks disagree on the state of {key!r}: {held}. {STATE_DIFFERS}")
        merge = Merge(described)
        sums = {
            name: _sum(group, merge.share(group.rank, store.tensors[key], name))
            for name in merge.lengths
        }
        merged[key] = TensorState.restore(merge.result(*owner), sums)
    runtime.replace({**store.tensors, **merged}, decisions={})


def _sum(group: Group, values: np.ndarray) -> np.ndarray:
    kernels, total = Native(), np.empty_like(values)
    for at in range(0, len(values), _MERGE_CHUNK):
        chunk = values[at : at + _MERGE_CHUNK]
        allreduce = Allreduce(group, kernels, f"{NAME}.merge", chunk.nbytes, "float32")
        allreduce.buffer[: chunk.nbytes] = chunk.view(np.uint8)
        kernels.mean("float32", complete(allreduce.run()), 0, total[at : at + _MERGE_CHUNK])
    return total * group.size
