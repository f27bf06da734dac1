"""The installer's decisions. `make setup` is what runs the real build."""

import sys

import pytest

from hvd_compress.cli import environment, install_horovod, main
from hvd_compress.cli.environment import HorovodProbe
from hvd_compress.cli.errors import CommandError
from hvd_compress.cli.install_horovod import build_settings, cache_key, explain, wanted_frameworks
from tests.support import run

TORCH = {"torch": "2.13.0"}


@pytest.mark.slow
def test_a_working_horovod_is_left_alone(tmp_path):
    done = run(["hvd-compress", "install-horovod", "--cache-dir", tmp_path])
    assert "leaving it alone" in done.stdout and not list(tmp_path.iterdir())


def test_the_users_settings_are_passed_on_and_win():
    env = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_WITH_MPI": "1", "HOME": "/nowhere"}
    assert build_settings(TORCH, env, have_mpi=False) == {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        **dict.fromkeys(("HOROVOD_WITH_MPI", "HOROVOD_WITH_GLOO", "HOROVOD_WITH_PYTORCH"), "1"),
        **dict.fromkeys(("HOROVOD_WITHOUT_TENSORFLOW", "HOROVOD_WITHOUT_MXNET"), "1"),
    }
    assert "HOROVOD_WITHOUT_MPI" in build_settings(TORCH, {}, have_mpi=False)
    assert "HOROVOD_WITHOUT_MPI" not in build_settings(TORCH, {}, have_mpi=True)


def test_a_framework_is_needed():
    assert (
        wanted_frameworks({**TORCH, "tensorflow": "2"}, {"HOROVOD_WITHOUT_TENSORFLOW": "1"})
        == TORCH
    )
    with pytest.raises(CommandError, match="pip install torch"):
        wanted_frameworks({}, {})


def test_the_cache_tells_builds_apart():
    keys = cache_key(TORCH, {}), cache_key({"torch": "2.1"}, {}), cache_key(TORCH, {"A": "1"})
    assert len(set(keys)) == 3 and f"py3.{sys.version_info[1]}" in keys[0]


def test_a_failure_is_explained():
    assert "--jobs 1" in explain("c++: fatal error: Killed signal terminated program cc1plus")
    assert explain(
        "Building error.cc.o\na.cc:3: error: no such type\nerror: build failed"
    ).startswith("a.cc:3")


@pytest.fixture
def no_horovod(monkeypatch):
    monkeypatch.setattr(environment, "probe_horovod", lambda name: HorovodProbe(error="absent"))
    monkeypatch.setattr(environment, "torch_sees_cuda", lambda: False)


@pytest.mark.slow
def test_a_download_with_another_hash_is_refused_and_the_log_named(
    no_horovod, monkeypatch, tmp_path, capsys
):
    (tmp_path / "horovod-0.28.1.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(install_horovod, "BUILD_PACKAGES", ("cffi",))
    assert main(["install-horovod", "--cache-dir", str(tmp_path / "cache")]) == 1
    (log,) = tmp_path.glob("cache/*/build.log")
    message = capsys.readouterr().err
    assert "not the published one" in message and str(log) in message


def test_a_cached_wheel_is_used_and_dropped_if_it_does_not_work(no_horovod, monkeypatch, tmp_path):
    calls, wheel = [], tmp_path / "key" / "horovod-0.28.1-any.whl"
    wheel.parent.mkdir()
    wheel.touch()
    monkeypatch.setattr(install_horovod, "cache_key", lambda *args: "key")
    monkeypatch.setattr(install_horovod, "_pip", lambda why, words, log: calls.append(words))
    assert main(["install-horovod", "--cache-dir", str(tmp_path)]) == 1
    assert {words[-1] for words in calls} == {str(wheel)} and not wheel.exists()
