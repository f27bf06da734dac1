"""The shapes that steps are timed on. Each function gives a model and a batch of input."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch
from torch import nn

from .methods import STACKS


def stack(layers: int, width: int) -> tuple[nn.Module, torch.Tensor]:
    parts = [p for _ in range(layers) for p in (nn.Linear(width, width), nn.LayerNorm(width))]
    return nn.Sequential(*parts), torch.randn(32, width)


class _Waiting(nn.Linear):
    """Most of its time is spent asleep, as a core's is while its GPU computes."""

    def __init__(self, width: int, seconds: float) -> None:
        super().__init__(width, width)
        self.seconds = seconds

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = nn.functional.layer_norm(super().forward(input), [self.out_features])
        time.sleep(self.seconds / 3)
        output.register_hook(lambda _: time.sleep(self.seconds * 2 / 3))
        return output


def waiting() -> tuple[nn.Module, torch.Tensor]:
    """25.2M parameters. A step waits for a second, two thirds of it in the backward pass."""
    layers, width = STACKS["wide"]
    parts = (_Waiting(width, 1 / layers) for _ in range(layers))
    return nn.Sequential(*parts), torch.randn(4, width)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU()),
            *(_convolution(width, width, 3, stride), nn.ReLU()),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.skip = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet50() -> tuple[nn.Module, torch.Tensor]:
    """25.6M parameters, on 4 images of 64 by 64."""
    parts, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            parts.append(_Bottleneck(inputs, 64 << stage, 2 if stage and not block else 1))
            inputs = 256 << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return nn.Sequential(*parts, *head), torch.randn(4, 3, 64, 64)


def gpt2() -> tuple[nn.Module, torch.Tensor]:
    """124M parameters with a tied embedding, on 32 tokens."""
    embedding, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
    embedding.weight = head.weight
    blocks = (
        nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True, norm_first=True)
        for _ in range(12)
    )
    return nn.Sequential(embedding, *blocks, nn.LayerNorm(768), head), torch.randint(50257, (1, 32))


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    **{name: functools.partial(stack, *sides) for name, sides in STACKS.items()},
    "resnet50": resnet50,
    "gpt2": gpt2,
    "waiting": waiting,
}
