"""What is trained. A task gives a model, each rank's batch at each step, and a score."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from examples import datasets

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Task:
    title: str
    metric: str
    optimizer: str  # sgd or adamw
    #: Steps, by the number of ranks.
    steps: dict[int, int]
    rate: float
    #: Whether each recipe searches from `rate` for its own best learning rate.
    tuned = False
    seeds = 3
    batch_size: int
    warm_share = 0.0
    min_bytes: int | str = 65536

    def model(self) -> nn.Module:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def score(self, model: nn.Module) -> float:
        raise NotImplementedError

    def batch(self, seed: int, step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.draw(np.random.default_rng([seed, step, rank]), self.batch_size)

    def loss(self, model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def schedule(self, progress: float) -> float:
        """A linear rise, then a cosine."""
        rise = min(1.0, progress / self.warm_share) if self.warm_share else 1.0
        return rise * (1 + math.cos(math.pi * progress)) / 2

    def badness(self, score: float) -> float:
        return -score if self.metric == "accuracy" else score


@functools.cache
def _fashion() -> list[list[torch.Tensor]]:
    return [[torch.from_numpy(part) for part in split] for split in datasets.load(FASHION)]


class Mlp(Task):
    title, metric, optimizer = "Fashion-MNIST, MLP", "accuracy", "sgd"
    steps = {2: 1400, 4: 1400, 16: 1400}  # noqa: RUF012
    rate, batch_size = 0.05, 32

    def model(self) -> nn.Module:
        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        return nn.Sequential(*layers)

    def draw(self, rng: np.random.Generator, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = _fashion()[0]
        chosen = rng.integers(len(labels), size=count)
        return images[chosen], labels[chosen]

    def score(self, model: nn.Module) -> float:
        images, labels = _fashion()[1]
        guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
        return 100 * float((guesses == labels).float().mean())


class Cnn(Mlp):
    title = "Fashion-MNIST, CNN"
    steps = {4: 1000, 16: 500}  # noqa: RUF012

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Unflatten(1, (1, 28, 28)),
            *(nn.Conv2d(1, 32, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 49, 64), nn.ReLU(), nn.Linear(64, 10)),
        )


class SmallCnn(Mlp):
    """It has 21,840 weights, and no tensor of 64 KiB."""

    title, min_bytes = "Fashion-MNIST, small CNN", "auto"
    steps = {2: 2000}  # noqa: RUF012
    rate = 0.02

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Unflatten(1, (1, 28, 28)),
            *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
        )


class _ByteModel(nn.Module):
    def __init__(self, length: int, width: int = 128) -> None:
        super().__init__()
        self.embed, self.place = nn.Embedding(256, width), nn.Parameter(torch.randn(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) + self.place
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


class Text(Task):
    """Python's own help topics. Every tenth one is held out."""

    title, metric, optimizer = "Byte-level Transformer", "loss", "adamw"
    steps = {2: 600, 4: 600, 16: 300}  # noqa: RUF012
    rate, tuned, batch_size, warm_share = 6e-3, True, 8, 0.05
    length, held_out = 32, 1024

    def tokens(self, text: str) -> list[int]:
        return list(text.encode())

    @functools.cached_property
    def corpus(self) -> list[torch.Tensor]:
        texts = [text for _, text in sorted(topics.items())]
        parts = [text for i, text in enumerate(texts) if i % 10], texts[::10]
        return [torch.tensor(self.tokens("\n".join(part))) for part in parts]

    def model(self) -> nn.Module:
        return _ByteModel(self.length)

    def draw(self, rng: np.random.Generator, count: int, part: int = 0) -> Any:
        tokens = self.corpus[part]
        starts = rng.integers(len(tokens) - self.length, size=(count, 1))
        windows = tokens[starts + np.arange(self.length + 1)]
        return windows[:, :-1], windows[:, 1:]

    def score(self, model: nn.Module) -> float:
        inputs, targets = self.draw(np.random.default_rng(0), self.held_out, part=1)
        parts = zip(inputs.chunk(8), targets.chunk(8))
        return float(np.mean([float(self.loss(model, *part)) for part in parts]))


class _Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.inner(tokens).logits


class FineTune(Text):
    """Needs `pip install transformers`. Dropout is off, so that runs differ by recipe alone."""

    title = "distilgpt2 fine-tune"
    steps = {4: 40}  # noqa: RUF012
    rate, tuned, batch_size, seeds = 2e-4, False, 1, 1
    length, held_out = 64, 64
    source = "distilbert/distilgpt2"

    def tokens(self, text: str) -> list[int]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.source, model_max_length=len(text))
        return tokenizer(" ".join(text.split())).input_ids

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        return _Logits(AutoModelForCausalLM.from_pretrained(self.source).eval())


TASKS = {"mlp": Mlp(), "cnn": Cnn(), "small": SmallCnn(), "text": Text(), "distilgpt2": FineTune()}
