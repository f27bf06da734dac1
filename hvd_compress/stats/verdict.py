"""Whether compression helps on this link, and what to change."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

from .link import Link
from .report import BROADCAST, BYPASSED, Stats, TensorStats
from .text import format_seconds

#: The ways in which a tensor misses the codec for good, each with its cause and its cure.
_UNCODED = {
    "exact: small": ("are smaller than min_bytes", "Lower it, or set min_bytes='auto'."),
    "exact: excluded": ("match `exclude`", "Narrow its patterns if accuracy allows."),
    "exact: not worth factoring": ("are not worth factoring", "Lower the rank, or use OneBit()."),
    "exact: not split": (
        "tensor parallelism does not split",
        "Give those layers a parallel style.",
    ),
    BYPASSED: ("are sparse", "Under Horovod, sparse_as_dense=True codes them."),
}
# Uncoded tensors matter once they have cut the ratio this many times, and are not all tiny.
_FAR_BELOW, _LEAST_BYTES = 3, 4096


def shortfall(tensors: Mapping[str, TensorStats]) -> str:
    """Why the ratio is far below the codec's, if it is."""
    sent: dict[str, float] = collections.defaultdict(float)
    for tensor in tensors.values():
        sent[tensor.method] += tensor.wire_bytes
    total, uncoded = sum(sent.values()), sum(sent[method] for method in _UNCODED)
    if uncoded <= _LEAST_BYTES or total < _FAR_BELOW * (total - uncoded):
        return ""
    worst = max(_UNCODED, key=sent.__getitem__)
    largest = max(tensors, key=lambda key: (tensors[key].method == worst, tensors[key].wire_bytes))
    ratio, (cause, cure) = sum(t.dense_bytes for t in tensors.values()) / total, _UNCODED[worst]
    return (
        f"The ratio is {ratio:.1f}, since {sent[worst] / total:.0%} of the bytes are gradients "
        f"that {cause}, such as {largest!r}. {cure}"
    )


def judge(
    stats: Stats, link: Link | None, sharers: int, queued: bool, chooses: bool
) -> tuple[tuple[float, float], str]:
    """The least and the most seconds saved in all, and the verdict, which claims what is sure.

    `sharers` ranks send over this rank's link. With `chooses`, the compressor is `Auto`.
    """
    if not stats.steps:
        return (0.0, 0.0), "This reading counts no step."
    if link is None:
        return (0.0, 0.0), shortfall(stats.tensors)
    steps, broadcast = stats.steps, stats.tensors.get(BROADCAST, TensorStats()).wire_bytes
    dense, wire = ((n - broadcast) * sharers / steps for n in (stats.dense_bytes, stats.wire_bytes))
    coding, waiting = stats.codec_seconds / steps, stats.wait_seconds / steps
    # A wait that all our messages in a row cannot explain is for a slower rank. Dense gradients
    # wait for that rank too, and may travel meanwhile. On a device it may be the coding instead.
    sending = wire / link.size * link.slow_seconds + stats.messages / steps * link.trip
    own_wait = waiting if queued else min(waiting, sending)
    # At best dense gradients travel behind all that follows the first, and end one trip later.
    # At worst nothing hides them, and they go twice around a ring.
    in_line = coding - stats._aside_seconds / steps
    hidden = max(stats._span_seconds / steps - in_line - own_wait, 0)
    dense_least = max(link.least_seconds(dense) - link.burst_seconds - hidden, 0) + link.trip
    dense_most = link.most_seconds(dense) + 2 * (link.ranks - 1) * link.trip
    ours_most = coding + own_wait
    # A device's own work may hide the host's.
    ours_least = 0 if queued else in_line + min(waiting, link.trip)
    least, most = dense_least - ours_most, dense_most - ours_least

    if least > 0:
        claim = f"saves at least {format_seconds(least)} a step"
    elif most < 0:
        claim = f"loses at least {format_seconds(-most)} a step"
    else:
        gain = f" up to {format_seconds(most)}" if most < math.inf else " time"
        claim = f"may lose up to {format_seconds(-least)} a step or save{gain}"
    if most < math.inf:
        theirs = f"{format_seconds(dense_least)} to {format_seconds(dense_most)}"
    else:
        theirs = f"at least {format_seconds(dense_least)}"

    if {t.method for key, t in stats.tensors.items() if key != BROADCAST} == {"exact: warm-up"}:
        advice = "Nothing is coded before warmup_steps have passed."
    elif least <= 0 and chooses:
        advice = "The link is fast enough to do without a compressor." * (most < 0)
    elif most < 0:
        advice = "Use Auto(), which sends dense gradients where that is quickest."
    elif least <= 0:
        advice = "To find out, time a run without it, or use Auto(), which times both."
        if (late := waiting - own_wait) > ours_most:
            advice = f"{format_seconds(late)} of the wait is for a slower rank. {advice}"
    elif 2 * broadcast > stats.wire_bytes:
        advice = f"Most of the bytes that are left are {BROADCAST}'s broadcast of the weights."
    elif queued:
        advice = "The wait includes the GPU's own work, so the saving is likely larger."
    elif (rest := waiting - link.least_seconds(wire)) > max(waiting - rest + coding, least / 4):
        advice = (
            f"Up to {format_seconds(rest)} of the wait is for latency, slower ranks or the average "
            "inside a host, which fewer bytes cannot cure."
        )
    elif min(link.least_seconds(wire), waiting) > max(2 * coding, dense_least / 20):
        advice = "Most of what is left is on the link, so a stronger codec would save more."
    else:
        advice = "Nothing needs changing."
    return (least * steps, most * steps), (
        f"On this {link.describe()}, compression {claim}: it codes for {format_seconds(coding)} "
        f"and waits for {format_seconds(waiting)}, where dense gradients would add {theirs}. "
        f"{shortfall(stats.tensors) or advice}"
    ).rstrip()
