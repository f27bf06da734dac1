"""The core's handle for torch tensors of any dtype, layout and device, and the rule for retries."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from ..exchange import Exchange, Outcome, StepContext
from ..kernels import Kernels
from ..policies import rules

_IN_PLACE = {torch.float32, torch.float16, torch.bfloat16}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorWork:
    """`accumulated` has, by index, means that all ranks' tensors hold. Only the rest is coded."""

    def __init__(
        self,
        exchange: Exchange,
        context: StepContext,
        accumulated: Mapping[int, torch.Tensor] | None = None,
    ) -> None:
        self.exchange, self.context, self._accumulated = exchange, context, accumulated or {}
        self._given: list[tuple[Sequence[int], Sequence[torch.Tensor]]] = []
        #: Whether to try again when another rank has withdrawn.
        self.outlasts_withdrawals = True
        self._start()

    def add(self, indices: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        self._given.append((indices, tensors))
        self._lend(indices, tensors)

    def wait(
        self, flags: int = 0, decays: Mapping[int, tuple[torch.Tensor, float]] | None = None
    ) -> Outcome:
        """Put the means in the tensors' place. `decays` has a weight and a rate by index.

        Ranks try again until they agree. That ends without means only if this rank has withdrawn,
        or if the exchange is retired, since the caller must then start with other values.
        """
        while True:
            if decays and (indices := sorted(decays.keys() - self.exchange.frozen.resting)):
                weights, rates = zip(*map(decays.__getitem__, indices))
                self.attempt.decay(indices, staged(weights, self.exchange.kernels), rates)
            outcome, options = self.attempt.wait(flags), self.exchange.runtime.options
            adds = outcome is Outcome.UNEVEN or (outcome.has_means and self._accumulated)
            if adds and rules.moves_every_weight(options):
                self.attempt.abort()
                raise ValueError(rules.ACCUMULATION_REFUSAL)
            if outcome.has_means:
                self._copy_back()
            attempt = self.attempt
            withdrawn = attempt.withdrawn if self.outlasts_withdrawals else attempt.any_withdrawn
            if outcome.has_means or outcome is Outcome.RENEW or withdrawn:
                return outcome
            if outcome is Outcome.UNEVEN:
                self._accumulated = {}
            self._start()
            for given in self._given:
                self._lend(*given)

    @torch.no_grad()
    def postpone(self, indices: Collection[int]) -> None:
        """After `wait`: keep these means for a later step, and give the others what was kept."""
        attempt, scale = self.attempt, self.context.loss_scale
        due = attempt.postponed
        tensors = self.tensors() if due or indices else {}
        for index, mean in due.items():
            tensor, attempt.postponing[index] = tensors[index], None
            tensor += torch.as_tensor(mean).to(tensor.device).view(tensor.shape) * scale
        for index in indices:
            if tensors[index].any():
                attempt.postponing[index] = (tensors[index].float() / scale).flatten()
                tensors[index].zero_()

    def tensors(self) -> dict[int, torch.Tensor]:
        return {i: tensor for given in self._given for i, tensor in zip(*given)}

    def _start(self) -> None:
        digest = _digest(self._accumulated.values())
        context = dataclasses.replace(self.context, accumulated_digest=digest)
        #: The core's handle of the latest try.
        self.attempt = self.exchange.start(context)
        self._copies: list[tuple[int, torch.Tensor, torch.Tensor]] = []

    def _lend(self, indices: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        lent = tensors
        if held := self._accumulated:
            lent = [t - held[i] if i in held else t for i, t in zip(indices, tensors)]
        lent = staged(lent, self.exchange.kernels)
        if lent is not tensors:
            self._copies += [row for row in zip(indices, tensors, lent) if row[1] is not row[2]]
        self.attempt.add(indices, lent)

    @torch.no_grad()
    def _copy_back(self) -> None:
        for index, tensor, mean in self._copies:
            if tensor.is_sparse:
                mean = mean.to(tensor.device, tensor.dtype).to_sparse(tensor.sparse_dim())
            tensor.copy_(mean)
            if index in self._accumulated:
                tensor += self._accumulated[index]


def device_of(kernels: Kernels) -> torch.device:
    return getattr(kernels, "device", torch.device("cpu"))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds of a tensor or a DTensor, outside autograd."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def staged(tensors: Sequence[torch.Tensor], kernels: Kernels) -> Sequence[torch.Tensor]:
    """The same sequence if the kernels can work in all of these, else one with copies."""
    if (device := device_of(kernels)).type == "cpu":
        placed = {tensor.is_cpu and not tensor.is_sparse for tensor in tensors}
    else:
        placed = {tensor.device == device and not tensor.is_sparse for tensor in tensors}
    usable = False not in placed and {tensor.dtype for tensor in tensors} <= _IN_PLACE
    if usable and all(map(torch.Tensor.is_contiguous, tensors)):
        return tensors
    return [_stage(tensor, device) for tensor in tensors]


def _stage(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    dtype = tensor.dtype if tensor.dtype in _IN_PLACE else torch.float32
    fits = (dtype, device) == (tensor.dtype, tensor.device) and not tensor.is_sparse
    if fits and tensor.is_contiguous():
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach().to_dense())


def _digest(tensors: Iterable[torch.Tensor]) -> int:
    """Sums of bits do not depend on the order of the tensors or on the number of threads."""
    return int(sum(t.view(_INTEGERS[t.element_size()]).sum().cpu() for t in tensors))
