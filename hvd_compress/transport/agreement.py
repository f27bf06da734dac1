"""How ranks find that they differ, or that one has failed, so that all of them raise."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping

from .group import Group

_NAME = "hvd_compress.agreement"
_SAME_JOB = "Give every rank the same model, compressor options and hvd_compress release."


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def require_equal(group: Group, facts: Mapping[str, object], fix: str = _SAME_JOB) -> None:
    """Name the first of each rank's facts that differ from rank 0's."""
    if len(set(group.gather_json(f"{_NAME}.digest", digest(facts)))) == 1:
        return
    everyone = group.gather_json(f"{_NAME}.facts", facts)
    for rank, theirs in enumerate(everyone):
        for name in {**everyone[0], **theirs}:
            first, other = (str(side.get(name, "absent")) for side in (everyone[0], theirs))
            if first != other:
                found = f"{first} on rank 0, but {other} on rank {rank}"
                raise ValueError(f"ranks disagree on {name}: {found}. {fix}")


def raise_together(group: Group, error: Exception | None, rank: int | None = None) -> None:
    """If any rank has an error, that rank raises it, and the others say what it was.

    They call it `rank`, or else by its number in the group.
    """
    own = error and [isinstance(error, ValueError), str(error) or repr(error)]
    said = own, group.rank if rank is None else rank
    for theirs, number in group.gather_json(f"{_NAME}.error", said):
        if theirs:
            is_refusal, text = theirs
            raise error or (ValueError if is_refusal else RuntimeError)(f"on rank {number}: {text}")


@contextlib.contextmanager
def together(group: Group) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. No rank may leave a peer waiting."""
    error = None
    try:
        yield
    except Exception as failure:
        error = failure
    raise_together(group, error)
