"""Every block of Python in the README and the docs runs. A diff runs as it is after the change."""

import os
import re

import numpy as np
import pytest

from tests.support import ROOT, TRAINER_CODE, code_blocks, normal

from .world import RANK, assert_equal_on_all_ranks, hvd

TORCH = os.environ["CASES_FRAMEWORK"] == "torch"


def blocks():
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        if page.name in ("fsdp.md", "restarts.md"):  # These need launches of their own.
            continue
        for number, code in enumerate(code_blocks(page)):
            if re.search(TRAINER_CODE, code):  # cases_trainers.py runs it.
                continue
            if bool(re.search("keras|tensorflow", code)) != TORCH:
                yield pytest.param(code, id=f"{page.stem}-{number}")


def given_names():
    """What the docs take for granted, and a function that gives the model's weights."""
    x, y = normal((8, 200), RANK), normal((8, 100), RANK, 1)
    if TORCH:
        import torch

        from .routes_torch import start_distributed

        start_distributed()
        torch.manual_seed(0)
        model = torch.nn.Linear(200, 100)
        names = {"torch": torch, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        names.update(x=torch.from_numpy(x), y=torch.from_numpy(y), device="cpu")
        names.update(loss_of=torch.nn.functional.mse_loss)
        return {**names, "model": model}, lambda: [p.detach().clone() for p in model.parameters()]
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.Input((200,)), tf.keras.layers.Dense(100)])
    names = {"tf": tf, "keras": tf.keras, "optimizer": tf.keras.optimizers.SGD(0.1)}
    names.update(x=x, y=y, loss_of=tf.keras.losses.MeanSquaredError())
    return {**names, "model": model}, model.get_weights


@pytest.mark.parametrize("code", blocks())
def test_the_code_runs_and_leaves_the_ranks_equal(code, tmp_path, monkeypatch):
    monkeypatch.chdir(hvd.broadcast_object(tmp_path))
    names, weights = given_names()
    before = weights()
    exec(code, {"hvd": hvd, "batches": [(names["x"], names["y"])] * 3, **names})
    assert_equal_on_all_ranks(weights())
    trains = bool(re.search(r"\.(step|fit|apply_gradients)\(", code))
    assert np.array_equal(before[0], weights()[0]) != trains
