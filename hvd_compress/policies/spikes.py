"""Tells a spike from the usual gradients, by the largest magnitude in a step's means.

A residual would keep most of a spike and replay it over many steps, where dense training clips it
once. The means are equal on all ranks, so all judge alike, as PowerSGD's residuals need.
"""

from __future__ import annotations

from ..state import Arenas

#: A spike's peak is more than this many times the usual one.
SPIKE = 64
# The usual peak rises quickly, so that a lasting change soon counts as usual. It falls slowly, so
# that large gradients which come every few steps do too.
_RISE, _FALL = 2.0, 0.96


def observe(arenas: Arenas, peak: float) -> bool:
    """Take note of the open step's peak. If it is a spike's, zero the residuals and say so."""
    if arenas.amplifies:
        return False
    peak /= arenas.tensors.loss_scale
    usual = max([state.peak for state in arenas.states], default=0.0)  # It is 0 at first.
    following = min(max(peak, _FALL * usual), _RISE * usual) if peak and usual else peak or usual
    for state in arenas.states:
        state.peak = following
    if spiked := 0 < SPIKE * usual < peak:
        arenas.discard(range(len(arenas.states)))
    return spiked
