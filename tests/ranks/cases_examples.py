"""The examples learn the digits with every codec. Guessing scores 10%."""

import importlib
import json
import os
import re

import pytest

from tests.support import CONFIGS, MAIN, ROOT

from .world import RANK, hvd

TORCH = os.environ["CASES_FRAMEWORK"] == "torch"


@pytest.fixture
def train(monkeypatch, capsys):
    def train(example, *arguments):
        """Rank 0's accuracy and ratio."""
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [example, "--epochs", "2", *arguments])
        importlib.import_module(example).main()
        found = re.search(r"accuracy ([\d.]+)%.* ([\d.]+) times", capsys.readouterr().out)
        return hvd.broadcast_object(RANK or list(map(float, found.groups())), name="result")

    return train


# cases_common.py shows that each codec gives the same bits in both frameworks.
@pytest.mark.parametrize("name", MAIN if TORCH else ["onebit"])
def test_every_codec_trains_the_example(train, name):
    example = "train_torch" if TORCH else "train_keras"
    # With feedback, random-k is a poor pair for the examples' momentum.
    config = CONFIGS["randomk-half" if name == "randomk" else name]
    accuracy, ratio = train(example, "--compression", json.dumps(config))
    assert accuracy > 65 and ratio > 1.9


def test_the_default_sends_over_25_times_fewer_bytes(train):
    accuracy, ratio = train("train_torch" if TORCH else "train_tape")
    assert accuracy > 85 and ratio > 25
