"""What is trained. A task gives a model, each rank's batch at each step, and a score."""

from __future__ import annotations

import collections
import functools
import math
import os
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from examples import image_data

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Task:
    title: str
    metric: str
    optimizer: str  # sgd, adamw, or muon with AdamW for all but the inner matrices
    #: Steps, by the number of ranks.
    steps: dict[int, int]
    rate: float
    #: Whether dense training searches from `rate` for its best learning rate.
    tuned = False
    #: Of each rank or, if `divides_batch`, of all together.
    batch_size: int
    divides_batch = False
    #: The most that a recipe is run with.
    seeds = 3
    warm_share = 0.0
    #: The largest norm of the mean gradient, or 0 for any.
    clip = 0.0
    #: With a number, the ratio that is reported leaves out the tensors that are sent exactly.
    min_bytes: int | str = 65536

    def model(self) -> nn.Module:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def score(self, model: nn.Module) -> float:
        raise NotImplementedError

    def batch(self, seed: int, step: int, rank: int, ranks: int) -> tuple[torch.Tensor, ...]:
        if self.divides_batch:
            whole = self.draw(np.random.default_rng([seed, step]), self.batch_size)
            return tuple(part.chunk(ranks)[rank] for part in whole)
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
    return [[torch.from_numpy(part) for part in split] for split in image_data.load(FASHION)]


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


class _Transformer(nn.Module):
    def __init__(self, length: int, words: int, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.place = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)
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
    clip, min_bytes = 1.0, "auto"
    length, held_out = 32, 1024

    def tokens(self, text: str) -> list[int]:
        return list(text.encode())

    @functools.cached_property
    def corpus(self) -> list[torch.Tensor]:
        texts = [text for _, text in sorted(topics.items())]
        parts = [text for i, text in enumerate(texts) if i % 10], texts[::10]
        return [torch.tensor(self.tokens("\n".join(part))) for part in parts]

    def model(self) -> nn.Module:
        return _Transformer(self.length, 256)

    def draw(self, rng: np.random.Generator, count: int, part: int = 0) -> Any:
        tokens = self.corpus[part]
        starts = rng.integers(len(tokens) - self.length, size=(count, 1))
        windows = tokens[starts + np.arange(self.length + 1)]
        return windows[:, :-1], windows[:, 1:]

    def score(self, model: nn.Module) -> float:
        inputs, targets = self.draw(np.random.default_rng(0), self.held_out, part=1)
        parts = zip(inputs.chunk(8), targets.chunk(8))
        return float(np.mean([float(self.loss(model, *part)) for part in parts]))


class Gpt(Text):
    """The words and symbols of Python's standard library. Every tenth module is held out."""

    title = "Token-level GPT"
    steps = dict.fromkeys((1, 2, 4, 8, 16), 400)
    rate, batch_size, divides_batch = 1.5e-3, 32, True
    words, width, layers = 2048, 128, 2

    @functools.cached_property
    def corpus(self) -> list[torch.Tensor]:
        paths = sorted(Path(os.__file__).parent.glob("*.py"))
        texts = [re.findall(r"[A-Za-z]+|\S|\n", path.read_text("utf-8")) for path in paths]
        parts = [text for i, text in enumerate(texts) if i % 10], texts[::10]
        common = collections.Counter(w for text in parts[0] for w in text).most_common(
            self.words - 1
        )
        numbers = {word: number for number, (word, _) in enumerate(common, 1)}
        return [torch.tensor([numbers.get(w, 0) for text in part for w in text]) for part in parts]

    def model(self) -> nn.Module:
        model = _Transformer(self.length, self.words, self.width, self.layers)
        model.head.weight, model.head.bias = model.embed.weight, None
        for weight in (model.embed.weight, model.place):
            nn.init.normal_(weight, std=0.02)
        return model


class MuonGpt(Gpt):
    title, optimizer = "Token-level GPT, Muon", "muon"
    rate = 1.2e-2


class WideGpt(Gpt):
    """Nothing was tuned on it, and its rate is a usual one for its width."""

    title = "Wide GPT, long run"
    steps = dict.fromkeys((1, 2, 4), 4000)
    rate, tuned, batch_size, seeds = 6e-4, False, 8, 1
    width, layers = 512, 1


class _Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.inner(tokens).logits


class Llama(Text):
    """Muon's steps are scaled to AdamW's size, so that both take one rate."""

    title, optimizer = "Byte-level Llama, Muon", "muon"
    steps = dict.fromkeys((1, 2, 4), 300)
    rate, batch_size, divides_batch = 2.4e-2, 16, True

    def model(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        sides = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sides)
        return _Logits(LlamaForCausalLM(config))


class FineTune(Text):
    """Nothing was tuned on it. Dropout is off, so that runs differ by recipe alone."""

    title = "distilgpt2 fine-tune"
    steps = dict.fromkeys((1, 2, 4, 16), 24)
    rate, batch_size, divides_batch = 2e-4, 16, True
    length, held_out = 16, 128
    source = "distilbert/distilgpt2"

    def tokens(self, text: str) -> list[int]:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.source, model_max_length=len(text))
        return tokenizer(" ".join(text.split())).input_ids

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        return _Logits(AutoModelForCausalLM.from_pretrained(self.source).eval())


class LongFineTune(FineTune):
    title = "distilgpt2, long fine-tune"
    steps = dict.fromkeys((1, 2), 200)
    rate, tuned, batch_size, seeds = 1e-4, False, 4, 1


TASKS = {
    **{"mlp": Mlp(), "cnn": Cnn(), "small": SmallCnn()},
    **{"text": Text(), "gpt": Gpt(), "muon": MuonGpt(), "llama": Llama(), "wide": WideGpt()},
    **{"distilgpt2": FineTune(), "long": LongFineTune()},
}
