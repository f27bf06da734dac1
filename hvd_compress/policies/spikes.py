"""Tells a spike from the usual gradients, by the largest magnitude in a step's means.

A residual would keep most of a spike and replay it over many steps, where dense training clips it
once. The means are equal on all ranks, so all judge alike, as PowerSGD's residuals need.
"""

from __future__ import annotations

#: A spike's peak is more than this many times the usual one.
SPIKE = 64
# The usual peak rises quickly, so that a lasting change soon counts as usual. It falls slowly, so
# that large gradients which come every few steps do too.
_RISE, _FALL = 2.0, 0.96


def is_spike(peak: float, usual: float) -> bool:
    """`usual` is 0 until a gradient has been seen."""
    return 0 < SPIKE * usual < peak


def next_usual(peak: float, usual: float) -> float:
    return min(max(peak, _FALL * usual), _RISE * usual) if peak and usual else peak or usual
