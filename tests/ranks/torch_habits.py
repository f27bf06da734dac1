"""Acts out a `Script` in PyTorch: as a loop of its own, or from the hooks of a trainer."""

import contextlib

import torch
from torch import nn

from tests.habits import CLIP, RATE, SHAPES
from tests.preemptions import FaultError
from tests.support import normal

#: What a trainer's hooks can do too, and what takes a loop of one's own.
IN_HOOKS = ("plain", "rare", "burst", "skip and step", "drop one", "divide", "restore")
IN_LOOPS = (*IN_HOOKS, "skip", "overflow", "generator", "closure", "new optimizer", "by hand")


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        for number, (name, shape) in enumerate(SHAPES.items()):
            setattr(self, name, nn.Parameter(torch.from_numpy(normal(shape, number))))

    def forward(self, batch):
        pairs = [(getattr(self, name), g) for name, g in batch.items()]
        return sum((w * torch.from_numpy(g).to(w.device)).sum() for w, g in pairs)


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().cpu().numpy().copy()


class Actor:
    """Each step is `begin`, the backward pass, `edit`, the optimizer's step and `end`."""

    def __init__(self, script, module):
        self.script, self.module, self.step = script, module, -1
        self.set_to_none = bool(script.rng.integers(2))

    @property
    def kind(self):
        return self.script.kinds[self.step]

    def weights(self):
        return {name: whole(weight) for name, weight in self.module.named_parameters()}

    def begin(self):
        self.step += 1
        if self.step == 0:
            self._saved = {k: v.clone() for k, v in self.module.state_dict().items()}
        if self.kind == "restore":
            self.module.load_state_dict(self._saved)
            self.script.restored()
        self._before, self._factor = self.weights(), 1.0
        return self.script.batch(self.step)

    def edit(self):
        gradients = [p.grad for p in self.module.parameters() if p.grad is not None]
        if "burst" in self.kind:
            norm = whole(nn.utils.clip_grad_norm_(self.module.parameters(), CLIP))
            self._factor = min(1, CLIP / float(norm))
        elif self.kind == "divide":
            self._factor = 0.25
            for gradient in gradients:
                gradient.div_(4)
        elif self.kind == "drop one":
            self.module.third.grad = None if self.set_to_none else self.module.third.grad.zero_()
        elif self.kind in ("skip", "skip and step", "overflow"):
            self.module.zero_grad(self.set_to_none)

    def end(self):
        self.script.note(self.step, self._before, self.weights(), self._factor)


class OwnLoop(Actor):
    """`distribute(optimizer)` gives the one to step. A scaler, if any, is never announced."""

    def __init__(self, script, module, model, distribute=lambda optimizer: optimizer):
        super().__init__(script, module)
        self._model, self._distribute = model, distribute
        self._make_optimizer()
        self._scaler, device = None, next(module.parameters()).device.type
        if script.rng.random() < 0.4 and hasattr(torch.amp, "GradScaler") and script.passes == 1:
            self._scaler = torch.amp.GradScaler(device, 64, growth_interval=2)

    def run(self):
        for _ in self.script.kinds:
            self.begin()
            if self.kind == "new optimizer":
                self._make_optimizer()
            if self.kind == "closure" and not self._scaler:
                self._optimizer.step(self._backward)
            else:
                self._compute()
                self._update()
            self.end()
            if self.kind == "generator":  # Its gradients are added to the means, and dropped.
                self._backward(part=9)
            self._zero_grad()

    def _make_optimizer(self):
        self._optimizer = self._distribute(torch.optim.SGD(self.module.parameters(), RATE))

    def _zero_grad(self):
        """Horovod's own takes no argument."""
        self._optimizer.zero_grad() if self.set_to_none else self.module.zero_grad(False)

    def _backward(self, part=0):
        loss = self._model(self.script.batch(self.step, part))
        (self._scaler.scale(loss) if self._scaler else loss).backward()
        getattr(self._optimizer, "synchronize", lambda: None)()

    def _compute(self):
        weights, sums = list(self.module.parameters()), 0
        for part in range(self.script.passes):
            self._backward(part)
            if self.script.passes > 1:
                sums = [w.grad + total for w, total in zip(weights, sums or [0] * len(weights))]
                self._zero_grad()
        for weight, total in zip(weights, sums or ()):
            weight.grad = total

    def _update(self):
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        self.edit()
        with getattr(self._optimizer, "skip_synchronize", contextlib.nullcontext)():
            if self.kind == "by hand":
                with torch.no_grad():
                    for weight in self.module.parameters():
                        weight -= RATE * weight.grad
            elif self.kind not in ("skip", "overflow"):
                self._optimizer.step()
        if self._scaler:
            self._scaler.update()


class Preemptible:
    """A job of `Preemptions`. `distribute(module)` gives the model to call and its optimizer."""

    def __init__(self, weights, distribute, retries=False):
        self._module, self.retries = Weights(), retries
        self._module.load_state_dict({name: torch.tensor(w) for name, w in weights.items()})
        self._module.forward = self._forward
        self._model, self._optimizer = distribute(self._module)

    def weights(self):
        return {name: whole(weight) for name, weight in self._module.named_parameters()}

    def step(self, batch, reach):
        reach("before")
        while True:
            self._optimizer.zero_grad()
            with contextlib.suppress(FaultError):
                self._model(batch, lambda gradient: reach("within")).backward()
                break
        reach("between")
        self._optimizer.step()
        reach("after")

    def _forward(self, batch, hook):
        """The hook runs when all gradients but the first weight's are there."""
        first = self._module.first * torch.from_numpy(batch["first"])
        first.register_hook(hook)
        return first.sum() + Weights.forward(self._module, {n: batch[n] for n in list(batch)[1:]})
