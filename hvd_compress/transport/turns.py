"""The order of a step's collectives, where all ranks must start them alike."""

from __future__ import annotations

from collections.abc import Sequence


def take_turns(rounds: Sequence[int], pauses: bool) -> list[list[int]]:
    """For each turn, the exchanges that start their next round in it.

    `rounds` counts those of the roll call, of each bucket and of the vote. A bucket has all its
    turns before the next. But each turn costs a trip, so the roll call shares those of the first
    bucket. The last bucket is mostly that of the small tensors, which is complete when the one
    before it is, and so these two share theirs with the vote.

    If every exchange `pauses` after its first round until the caller waits, the first rounds all
    come first. The later ones then share the last turns.
    """
    vote = len(rounds) - 1
    buckets = list(range(1, vote))
    groups = [*([bucket] for bucket in buckets[:-2]), [*buckets[-2:], vote]]
    groups[0].insert(0, 0)
    if pauses:
        early = {index for group in groups[:-1] for index in group}
        left = [count - (index in early) for index, count in enumerate(rounds)]
        return groups[:-1] + _together(range(len(rounds)), left)
    return [turn for group in groups for turn in _together(group, rounds)]


def _together(group: Sequence[int], rounds: Sequence[int]) -> list[list[int]]:
    """All of a group end together, which gives their rounds between hosts the same turns."""
    return [
        [index for index in group if rounds[index] >= left]
        for left in range(max(rounds[index] for index in group), 0, -1)
    ]
