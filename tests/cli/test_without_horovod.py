"""The commands in an environment that has torch, and neither Horovod nor TensorFlow."""

import json
import re
import venv
from pathlib import Path

import pytest

import hvd_compress
from hvd_compress.cli import environment, links, main
from tests.support import ROOT, require_program, run, torchrun

COMMAND = "-m", "hvd_compress.cli"
OWN_MODEL = """
import torch

def build():
    layers = torch.nn.Linear(64, 64).requires_grad_(False), torch.nn.Linear(64, 1000)
    return torch.nn.Sequential(*layers), {"input": torch.randn(4, 64)}, lambda y: y.square().mean()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch-alone")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if not re.match("horovod|tensorflow|keras|tf_keras|.*hvd_compress", entry.name):
            (site / entry.name).symlink_to(entry)
    (site / "hvd_compress").symlink_to(ROOT / "hvd_compress")
    return folder / "bin" / "python"


@pytest.mark.slow
def test_doctor_passes(python, tmp_path):
    output = run([python, *COMMAND, "doctor"], cwd=tmp_path, python=python).stdout
    assert "2 ranks of DDP: the self-test passed" in output and "do not need it" in output


@pytest.mark.slow
def test_bench_times_the_users_model_on_any_link_or_under_torchrun(python, tmp_path):
    require_program("tc", "iproute2")
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    bench = *COMMAND, "bench", "--models", "mine:build", "--rounds", 1, "--steps", 2

    def rows():
        return {r["method"]: r for r in json.loads((tmp_path / "bench.json").read_text())["steps"]}

    run([python, *bench, "--links", "2.5 Gbit/s"], cwd=tmp_path, python=python)
    assert {"ddp", "ddp-powersgd", "onebit"} <= rows().keys() and "hvd-none" not in rows()
    assert (rows()["onebit"]["link"], rows()["onebit"]["dense_bytes"]) == ("2.5gbit", 4 * 65000)
    torchrun(3, *bench, "--methods", "onebit", cwd=tmp_path, python=python)
    assert (rows()["onebit"]["ranks"], rows()["onebit"]["link"]) == (3, "own network")


def test_what_needs_horovod_says_so(monkeypatch, capsys):
    monkeypatch.setattr(environment, "has_horovod", lambda: False)
    assert main(["bench", "--methods", "hvd-none"]) == 1
    assert "hvd-none needs Horovod" in capsys.readouterr().err


@pytest.mark.parametrize(
    "typed", ["250mbit", "250 Mbit/s", "250Mbps", "250M", "0.25gbit", ".25GbE"]
)
def test_a_rate_is_read_as_people_type_it(typed):
    assert links.bits_a_second(links.name_of(typed)) == 250_000_000


@pytest.mark.parametrize("typed", ["250", "0mbit", "250MB/s", "250MBps", "fast"])
def test_a_rate_that_could_be_misread_is_refused(typed):
    with pytest.raises(ValueError, match="such as 250mbit"):
        links.name_of(typed)


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"hvd-compress {hvd_compress.__version__}\n"
