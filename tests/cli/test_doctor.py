import pytest

from hvd_compress.cli import environment, main
from hvd_compress.cli.environment import HorovodProbe
from tests.support import run


def test_a_sound_installation_passes_in_both_frameworks():
    output = run(["hvd-compress", "doctor"], 600).stdout
    assert output.count("the self-test passed, with 30 times fewer bytes") == 2
    assert "built with gloo" in output and "instruction set" in output and "OpenMP" in output


@pytest.mark.parametrize(
    ("frameworks", "probe", "isa", "fix"),
    [
        ({}, None, "", "pip install torch"),
        (
            {"torch": "2"},
            HorovodProbe(error="undefined symbol"),
            "",
            "hvd-compress install-horovod",
        ),
        ({"torch": "2"}, HorovodProbe("0.27.0"), "", "hvd-compress install-horovod --force"),
        ({"torch": "2"}, HorovodProbe("0.28.1"), "mmx", "unset HVD_COMPRESS_ISA"),
    ],
)
def test_each_problem_comes_with_its_fix(frameworks, probe, isa, fix, monkeypatch, capsys):
    monkeypatch.setattr(environment, "frameworks", lambda: frameworks)
    monkeypatch.setattr(environment, "probe_horovod", lambda name: probe)
    monkeypatch.setenv("HVD_COMPRESS_ISA", isa)
    assert main(["doctor", "--no-self-test"]) == 1
    assert f"Fix: {fix}" in capsys.readouterr().out
