"""What users install resolves against PyPI alone, and its floors are those that are tested."""

import os
import re
import sys

import pytest
import tomllib

from hvd_compress.seams import internals
from tests.support import ROOT, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FLOORS = ROOT / "requirements-floors.txt"


def resolve(requirements, *options):
    """uv reads none of pip's settings, so no local wheel or constraint can help or hinder."""
    without_settings = dict.fromkeys(name for name in os.environ if name.startswith("UV_"))
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--no-config",
        "--only-binary",
        ":all:",
    ]
    return releases(run([*command, *options, requirements], **without_settings).stdout)


def releases(text, operator="=="):
    """The major and minor release that each requirement in the text names."""
    found = re.findall(rf"([\w-]+)(?:\[\w+\])?{operator}(\d+)(?:\.(\d+))?", text)
    return {name: f"{major}.{minor or 0}" for name, major, minor in found}


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("file", sorted(path.name for path in ROOT.glob("requirements*.txt")))
def test_each_requirements_file_resolves(file, machine):
    found = resolve(ROOT / file, "--python-platform", f"{machine}-manylinux_2_28")
    assert found["torch"] == releases((ROOT / file).read_text())["torch"]


@pytest.mark.slow
@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_each_extra_resolves_to_the_newest_releases_and_to_its_floors(extra, resolution, tmp_path):
    wanted = "\n".join([*PROJECT["dependencies"], *EXTRAS[extra]])
    (tmp_path / "wanted.txt").write_text(wanted)
    found = resolve(tmp_path / "wanted.txt", "--resolution", resolution, "--python-version", "3.11")
    floors = releases(wanted, ">=")
    assert floors.keys() <= found.keys()
    if resolution == "lowest-direct":
        assert {name: found[name] for name in floors} == floors


def test_the_floors_are_tested():
    makefile = (ROOT / "Makefile").read_text()
    legacy = releases(makefile[makefile.index("micromamba create") :], "==?")
    legacy.update(torch=legacy["pytorch"], keras=legacy["tensorflow"])
    assert PROJECT["requires-python"] == f">={legacy['python']}"
    on_legacy = [EXTRAS[name] for name in ("torch", "keras", "lightning")]
    assert releases(str([PROJECT["dependencies"], on_legacy]), ">=").items() <= legacy.items()

    floors, tested = releases(str(EXTRAS), ">="), releases(FLOORS.read_text())
    assert [tested[name] for name in ("transformers", "accelerate")] == [
        floors[name] for name in ("transformers", "accelerate")
    ]


def test_errors_advise_the_releases_that_are_tested():
    pinned = releases((ROOT / "Makefile").read_text() + (ROOT / "requirements-dev.txt").read_text())
    pinned.update(tf_keras=pinned["tf-keras"], pytorch_lightning=pinned["lightning"])
    pinned.update(lightning_fabric=pinned["lightning"])
    assert {name: pinned[name] for name in internals.TESTED} == internals.TESTED
