"""Lets clipping by norm see the norm of the exact mean, which coding noise would raise.

A gradient that holds a mean is an ordinary tensor, and PyTorch has no hook on its norm. So the
function behind `clip_grad_norm_` and `get_total_norm` is replaced, for those gradients alone.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils import clip_grad

from ... import seams
from ...policies import clipping
from ...policies.updates import norm_of
from ...state import Habits
from ..work import local
from . import gains
from .samples import Sample

Norm = Callable[[list[torch.Tensor]], torch.Tensor]

_known: weakref.WeakSet[Noise] = weakref.WeakSet()


class Noise:
    """What one step's coding has done to the norm of these weights' gradients, while it `holds`.

    A rotated codec raises each tensor's by a known `inflation`. One that sends gradients late has
    none, so the norm is held to a `bound` for the means as they were when `sample` was taken.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        inflation: Sequence[float],
        bound: float,
        sample: Sample,
        holds: Callable[[], bool],
    ) -> None:
        self.parameters, self.inflation, self.holds = parameters, inflation, holds
        self.bound, self._sample = bound, sample
        #: Whether the loop has taken a norm that was corrected.
        self.asked = False
        _known.add(self)

    def hold_to_bound(self, norm: torch.Tensor) -> torch.Tensor:
        now = self._sample.gradients(self._sample.chosen)
        shown = np.isfinite(now)
        before = norm_of(self._sample.means[shown])
        scaling = norm_of(now[shown]) / before if before else 1  # As by a GradScaler.
        return torch.maximum(norm.clamp(max=self.bound * scaling), norm / clipping.MOST_INFLATION)

    @torch.no_grad()
    def widen_own_clip(
        self, habits: Habits, indices: set[int], share: float, agreed: bool
    ) -> float:
        """Give back what the loop's own code has clipped for the noise, and say the share then.

        It clips by norm if different shares of the means leave the same norm. What a rank has seen
        of that may be its own, so no gradient changes unless all ranks have `agreed` beforehand.
        """
        if not 0 < share < 0.99:
            return share
        gradients = [g for i in sorted(indices) if (g := self.parameters[i].grad) is not None]
        plain = all(type(g) is torch.Tensor and not g.is_sparse for g in gradients)
        if not (gradients and plain):
            return share
        tolerance = max(1e-4, *(torch.finfo(dtype).eps for dtype in {g.dtype for g in gradients}))
        if not agreed and (
            self.asked or math.isclose(share, habits.limit_share, rel_tol=tolerance)
        ):
            return share
        norm = float(_plain_norm(gradients))
        if not (clipping.note_limit(habits, norm, share, tolerance) and agreed):
            return share
        gain = min(norm / float(_without_noise(gradients, _plain_norm)), 1 / share)
        torch._foreach_mul_(gradients, gain)
        return share * gain


@functools.cache
def install() -> None:
    if hasattr(clip_grad, "_get_total_norm"):
        seams.wrap(clip_grad, "_get_total_norm", "tensors norm_type")(_get_total_norm)
        vars(torch.nn.utils)["get_total_norm"] = clip_grad._get_total_norm
    else:
        seams.wrap(clip_grad, "clip_grad_norm_", "parameters max_norm norm_type")(_clip_grad_norm)
        vars(torch.nn.utils)["clip_grad_norm_"] = clip_grad.clip_grad_norm_


def _get_total_norm(
    original: seams.Original, tensors: Any, norm_type: Any = 2.0, *args: object, **kwargs: object
) -> torch.Tensor:
    def norm(some: list[torch.Tensor]) -> torch.Tensor:
        return original(some, norm_type, *args, **kwargs)

    listed = [tensors] if torch.is_tensor(tensors) else list(tensors)
    if float(norm_type) != 2 or torch.compiler.is_compiling():  # A graph cannot know the noise.
        return norm(listed)
    return _without_noise(listed, norm)


@torch.no_grad()
def _clip_grad_norm(
    original: seams.Original,
    parameters: Any,
    max_norm: float,
    norm_type: Any = 2.0,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    """Before torch 2.6 one function takes the norm and clips, so its threshold is raised."""
    listed, ratio = [parameters] if torch.is_tensor(parameters) else list(parameters), 1.0
    gradients = [parameter.grad for parameter in listed if parameter.grad is not None]
    if float(norm_type) == 2 and _groups(gradients).keys() - {1}:
        ratio = float(_plain_norm(gradients) / _without_noise(gradients, _plain_norm))
        ratio = ratio if math.isfinite(ratio) else 1.0
    return original(listed, max_norm * ratio, norm_type, *args, **kwargs) / ratio


def _groups(tensors: list[torch.Tensor]) -> dict[float | Noise, list[torch.Tensor]]:
    """By their inflation, or by the noise whose bound they share."""
    keys: dict[int, float | Noise] = {}
    given = set(map(id, tensors))
    for noise in [noise for noise in _known if noise.holds()]:
        ids = [id(parameter.grad) for parameter in noise.parameters]
        noise.asked |= not given.isdisjoint(ids)
        keys.update(dict.fromkeys(ids, noise) if noise.bound else zip(ids, noise.inflation))
    groups = collections.defaultdict(list)
    for tensor in tensors:
        noisy = id(tensor) in keys and not gains.has_divided(tensor)
        groups[keys[id(tensor)] if noisy else 1].append(tensor)
    return groups


@torch.no_grad()
def _without_noise(tensors: list[torch.Tensor], norm: Norm) -> torch.Tensor:
    if not (groups := _groups(tensors)).keys() - {1}:
        return norm(tensors)
    parts = []
    for key, members in groups.items():
        part = norm(members).to(tensors[0].device)
        if isinstance(key, Noise):
            part = key.hold_to_bound(part)
        else:
            local(part).div_(key)  # A DTensor would gather its shards' norms for this.
        parts.append(part)
    return torch.linalg.vector_norm(torch.stack(parts))


def _plain_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    norms = [norm.to(tensors[0].device) for norm in torch._foreach_norm(tensors)]
    return torch.linalg.vector_norm(torch.stack(norms))
