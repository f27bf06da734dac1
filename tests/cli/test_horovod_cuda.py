"""When Horovod is built for CUDA, and what the user is told before the build."""

import re

import pytest

from hvd_compress.cli import environment, horovod_cuda, install_horovod, main
from hvd_compress.cli.environment import HorovodProbe
from hvd_compress.cli.errors import CommandError
from hvd_compress.cli.horovod_cuda import HOME, notice, settings

NCCL = {"HOROVOD_GPU_OPERATIONS": "NCCL"}


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """As in NVIDIA's runtime images, the usual folder exists but holds no compiler."""
    monkeypatch.setattr(horovod_cuda, "_USUAL_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.fixture
def toolkit(tmp_path):
    (home := tmp_path / "cuda").joinpath("bin").mkdir(parents=True)
    (home / "bin" / "nvcc").touch(0o755)
    (home / "include").mkdir()
    (home / "include" / "cuda_runtime.h").touch()
    return str(home)


def test_with_no_gpu_it_is_for_the_cpu_even_beside_a_toolkit(toolkit):
    assert settings({"CUDA_HOME": toolkit, "HOROVOD_GPU_OPERATIONS": ""}, gpu_visible=False) == {}
    assert "for the CPU" in notice({}, gpu_visible=False)


@pytest.mark.parametrize("key", [HOME, "CUDA_HOME", "CUDA_PATH", "PATH"])
def test_a_gpu_gets_the_first_toolkit_that_has_a_compiler(key, toolkit, tmp_path):
    env = {"CUDA_HOME": str(tmp_path), key: f"{toolkit}/bin" if key == "PATH" else toolkit}
    assert settings(env, gpu_visible=True) == {HOME: toolkit}
    assert toolkit in notice({HOME: toolkit}, gpu_visible=True)


def test_a_script_that_only_calls_nvcc_is_no_toolkit(toolkit, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    monkeypatch.setattr(horovod_cuda, "_USUAL_HOME", toolkit)
    assert settings({"PATH": str(tmp_path / "bin")}, gpu_visible=True) == {HOME: toolkit}


def test_a_gpu_without_a_toolkit_gets_a_warning_and_a_cpu_build():
    assert settings({}, gpu_visible=True) == {}
    assert "NOT take tensors on your GPU" in notice({}, gpu_visible=True)


@pytest.mark.parametrize("env", [NCCL, {"HOROVOD_GPU": "CUDA"}, {HOME: "/nowhere"}])
def test_asking_for_gpus_without_a_toolkit_is_refused(env):
    with pytest.raises(
        CommandError, match=f"{next(iter(env))} asks for .* no CUDA toolkit.*CUDA_HOME"
    ):
        settings(env, gpu_visible=False)


def test_rocm_needs_no_nvcc():
    assert settings({**NCCL, "HOROVOD_GPU": "ROCM"}, gpu_visible=False) == {}


def test_nccl_is_pips_unless_the_user_names_another(toolkit, tmp_path):
    (nccl := tmp_path / "site" / "nvidia" / "nccl").joinpath("include").mkdir(parents=True)
    (nccl / "include" / "nccl.h").touch()
    env = {**NCCL, "CUDA_HOME": toolkit}
    pips = {HOME: toolkit, "HOROVOD_NCCL_HOME": str(nccl), "HOROVOD_NCCL_LINK": "SHARED"}
    for more in ({}, {"HOROVOD_NCCL_LINK": "shared"}, {"HOROVOD_NCCL_HOME": ""}):
        assert settings({**env, **more}, False) == pips
    for more in ({"HOROVOD_NCCL_LIB": "/own"}, {"HOROVOD_NCCL_LINK": "STATIC"}):
        assert settings({**env, **more}, False) == {HOME: toolkit}


@pytest.mark.parametrize(
    ("built_with", "gpu", "env", "said"),
    [
        ("gloo", True, "CUDA_HOME", "Installing.*for CUDA"),
        ("gloo", False, HOME, "Installing.*for CUDA"),
        ("gloo", False, "CUDA_HOME", "leaving it alone.\n$"),
        ("gloo", True, "UNRELATED", "leaving it alone.\n.*NOT take tensors"),
        ("cuda", True, "HOROVOD_GPU_OPERATIONS", "leaving it alone.\n$"),
    ],
)
def test_a_working_horovod_is_replaced_only_to_gain_cuda(
    built_with, gpu, env, said, toolkit, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr("os.environ", {env: toolkit})
    monkeypatch.setattr(environment, "torch_sees_cuda", lambda: gpu)
    monkeypatch.setattr(environment, "probe_horovod", lambda name: HorovodProbe("", (built_with,)))
    monkeypatch.setattr(install_horovod, "_build", lambda *arguments: "wheel")
    monkeypatch.setattr(install_horovod, "_pip", lambda *arguments: None)
    assert main(["install-horovod", "--cache-dir", str(tmp_path)]) == 0
    assert re.search(said, capsys.readouterr().out)
