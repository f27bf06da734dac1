"""The model and the data that the trainers' examples share."""

from __future__ import annotations

from pathlib import Path

import image_data
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self, data: Path | None) -> None:
        super().__init__()
        torch.manual_seed(0)
        (images, labels), self._test = image_data.load(data)
        #: The training set, as dictionaries of this model's arguments.
        self.examples = [{"image": x, "labels": y} for x, y in zip(images, labels)]
        self.layers = nn.Sequential(
            nn.Linear(images.shape[1], 2048), nn.ReLU(), nn.Linear(2048, 10)
        )

    def forward(self, image: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(image), labels)}

    def accuracy(self) -> float:
        images, labels = self._test
        guesses = self.layers.cpu()(torch.from_numpy(images)).argmax(1).numpy()
        return (guesses == labels).mean()
