"""Whether compression helps on this link, and what to change."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from .report import BYPASSED, Stats, TensorStats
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


def judge(stats: Stats, sharers: int, queued: bool, chooses: bool) -> tuple[float, str]:
    """The seconds saved in all, and the verdict. `sharers` ranks send over this rank's link.

    With `chooses`, the compressor is `Auto`. Latency and waits for slower ranks are left out,
    since a dense exchange has them too.
    """
    if not stats.steps:
        return 0.0, "This reading counts no step."
    if not stats.link_gbit:
        return 0.0, shortfall(stats.tensors)
    a_byte = 8 * sharers / (stats.link_gbit * 1e9) / stats.steps
    dense, wire = stats.dense_bytes * a_byte, stats.wire_bytes * a_byte
    coding, waiting = stats.codec_seconds / stats.steps, stats.wait_seconds / stats.steps
    saved = dense - wire - coding
    if {tensor.method for tensor in stats.tensors.values()} == {"exact: warm-up"}:
        advice = "Nothing is coded before warmup_steps have passed."
    elif saved <= 0 and chooses:
        advice = "The link is fast enough to do without a compressor."
    elif saved <= 0:
        advice = "Use Auto(), which sends dense gradients where that is quickest."
    elif queued:
        advice = "Take off the GPU's time for coding, which `hvd-compress doctor --gpu` gives."
    elif waiting - wire > max(wire + coding, saved / 4):
        advice = (
            f"A step also waits {format_seconds(waiting - wire)} for latency, slower ranks or "
            "the average inside a host, which fewer bytes cannot cure."
        )
    elif wire > max(2 * coding, dense / 20):
        advice = "Most of what is left is on the link, so a stronger codec would save more."
    else:
        advice = "Nothing needs changing."
    return saved * stats.steps, (
        f"On this link of {float(f'{stats.link_gbit:.2g}'):g} Gbit/s, compression "
        f"{'saves up to' if saved > 0 else 'loses at least'} {format_seconds(abs(saved))} a step: "
        f"it codes for {format_seconds(coding)} and sends for {format_seconds(wire)}, where dense "
        f"gradients would take {format_seconds(dense)}. {shortfall(stats.tensors) or advice}"
    )
