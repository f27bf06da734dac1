"""Lets a worker that joins an elastic job pass the collective calls at the start of its script.

The others made those calls long ago, and wait for it in `state.sync()`. So both begin with the same
message, in which each rank says where it is.
"""

from __future__ import annotations

from .group import Group, default_group

_NAME = "hvd_compress.newcomers"
_CALL, _FIRST_SYNC, _LATER_SYNC = "call", "first sync", "later sync"
_UNEVEN = (
    "only some ranks have called hvd_compress.save or load before the elastic job's training "
    "function. Call it on all of them: only rank 0 needs the file."
)
_has_synced = False


def is_newcomer(group: Group) -> bool:
    """Before a collective call: whether the other ranks are past it, so that it must be skipped."""
    everyone = default_group() if group.elastic else None
    if everyone is None or everyone.size != group.size:
        return False
    return _LATER_SYNC in _places(group, _CALL)


def admit() -> None:
    """Before `state.sync()`: answer the newcomers' calls until they have all got here."""
    global _has_synced
    place, _has_synced = _LATER_SYNC if _has_synced else _FIRST_SYNC, True
    if (group := default_group()) and group.elastic:
        while _CALL in _places(group, place):
            pass


def _places(group: Group, own: str) -> set[str]:
    if (places := set(group.gather_json(_NAME, own))) == {_CALL, _FIRST_SYNC}:
        raise RuntimeError(_UNEVEN)
    return places
