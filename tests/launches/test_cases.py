"""Runs tests/ranks on real Horovod, with many cases in each launch."""

import functools

import pytest

from tests.support import horovodrun

from .runner import cases, run_cases
from .stacks import stack

TORCH = "common docs adam average ddp ddp_loops loops steps torch triton"
#: The cases of each stack. The legacy one has Keras 2, of which tf-keras is a later release.
CHOSEN = {
    "current": "",
    "legacy": "not (gets_its_state and 3-)",
    "tf-keras": "lossless or format_1 or (overflow and compile) or horovods or changed or legacy",
}
LAUNCHES = [
    (
        "current",
        "tensorflow",
        2,
        "common examples docs gains keras keras_state tensorflow tensorflow_loops",
    ),
    ("current", "torch", 2, f"{TORCH} examples"),
    ("current", "tensorflow", 3, "common"),
    ("current", "torch", 3, TORCH),
    ("legacy", "tensorflow", 2, "common gains keras keras_state tensorflow tensorflow_loops"),
    ("legacy", "torch", 2, "common adam average ddp ddp_loops loops steps torch"),
    ("tf-keras", "tensorflow", 2, "gains keras"),
    *(("current", "torch", ranks, "common average") for ranks in (1, 4)),
    *(("current", "tensorflow", ranks, "common") for ranks in (1, 4)),
]


@pytest.mark.parametrize(
    ("name", "framework", "ranks", "files"),
    LAUNCHES,
    ids=["-".join(map(str, launch[:3])) for launch in LAUNCHES],
)
def test_cases(name, framework, ranks, files, tmp_path):
    env = {"CASES_FRAMEWORK": framework, "HOROVOD_DYNAMIC_PROCESS_SETS": int(ranks == 4)}
    if framework == "tensorflow" and (name, ranks) != ("current", 2):  # Tracing is slow.
        env["CASES_ROUTES"] = "tape graph-keras" if ranks in (1, 4) else "graph-keras"
    env["CASES_SEEDS"] = "220:224" if name == "legacy" else "300:304" if ranks == 3 else "200:208"
    launch = functools.partial(horovodrun, ranks, **env, **stack(name))
    run_cases(launch, ranks, [*cases(files), "-k", CHOSEN[name]], tmp_path)
