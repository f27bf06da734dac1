"""The sdist and the wheel install, and run the example, outside the checkout."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.support import ROOT, horovodrun, run

pytestmark = pytest.mark.slow
SHOW = "import hvd_compress.kernels as k; print(k.__file__, 'OpenMP', k.has_openmp())"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("build") / "source"
    ignore = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignore)
    run([sys.executable, "-m", "build", "--sdist"], cwd=source)
    return next((source / "dist").glob("*.tar.gz"))


def install_and_train(package, sdist, folder, **env):
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"
    run([*pip, "--target", folder / "site", package], 900, cwd=folder, **env)
    with tarfile.open(sdist) as archive:
        for member in archive:
            if "/examples/" in member.name and member.isfile():
                (folder / member.name.split("/")[-1]).write_bytes(
                    archive.extractfile(member).read()
                )
    outside = {"cwd": folder, "PYTHONPATH": folder / "site"}
    done = horovodrun(2, "train_torch.py", "--epochs", 1, spec="sketch", **outside)
    assert "Test accuracy" in done.stdout and "hvd-compress: The script has chosen" in done.stdout
    shown = run([sys.executable, "-c", SHOW], **outside).stdout
    assert str(folder / "site") in shown
    return shown


def test_the_wheel_is_abi3_and_typed(sdist, tmp_path):
    pip = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir"
    run([*pip, sdist], 900, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-cp39-abi3-*.whl")
    assert "hvd_compress/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert "OpenMP True" in install_and_train(wheel, sdist, tmp_path)


def test_the_sdist_builds_without_openmp(sdist, tmp_path):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')  # It is quicker.
    compiler.chmod(0o755)
    shown = install_and_train(sdist, sdist, tmp_path, HVD_COMPRESS_OPENMP=0, CC=compiler)
    assert "OpenMP False" in shown
