"""The installations that distributed tests run on."""

import shutil
import sys

import pytest

from tests.support import ROOT

_ROOT_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def stack(name):
    """The arguments of a launch on the stack "current", "tf-keras", "floors" or "legacy"."""
    common = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "TF_USE_LEGACY_KERAS": None}
    common.update(TF_ENABLE_ONEDNN_OPTS=1, TF_NUM_INTRAOP_THREADS=1)  # Twice as fast on AVX2.
    if name == "floors":
        return {"python": ROOT / ".venv-floors" / "bin" / "python", **common}
    if name != "legacy":
        keras = {"TF_USE_LEGACY_KERAS": 1} if name == "tf-keras" else {}
        return {"python": sys.executable, **common, **keras}
    python = ROOT / ".venv-legacy" / "bin" / "python"
    if python.exists():
        return {"python": python, **common, **_ROOT_MPI}
    if shutil.which("micromamba"):
        pytest.fail("the legacy stack is missing; run `make legacy`")
    pytest.skip("the legacy stack needs micromamba, which is not installed")
