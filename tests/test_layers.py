"""Imports run one way, and only the files that serve a framework import it."""

import ast
import importlib.util

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "hvd_compress"
#: A layer may import only those before it. A module is in the longest layer that its name has.
LAYERS = """
    _version config.validation seams stats kernels transport codecs config state reducers plan
    policies exchange compressors checkpoint horovod torch.back_ends torch.work torch.loops
    torch.callbacks torch.local torch.average torch.horovod torch.ddp torch.fsdp torch.models
    torch.trainers torch tensorflow keras lightning pytorch_lightning transformers run cli __init__
""".split()  # noqa: SIM905
#: `state_dict()` may be asked for by a library that resumes on other ranks, as `load` does.
UPWARD = ("compressors", "hvd_compress.checkpoint.dcp")
#: No client of the core imports another.
CLIENTS = {"torch.average", "torch.horovod", "torch.ddp", "torch.fsdp", "tensorflow"}
#: The places that may import each framework.
ALLOWED = {
    "torch": (
        "torch",
        "run.torch",
        "cli",
        "kernels.t",
        "transport.torch_",
        "transport.horovod_torch",
    ),
    "triton": ("torch.back_ends", "kernels.triton"),
    "tensorflow": (
        "tensorflow",
        "keras",
        "cli",
        "horovod.keras_3",
        "transport.horovod_tensorflow",
    ),
    "horovod": ("horovod", "torch.horovod", "tensorflow", "keras", "cli", "transport.horovod_"),
}
MODULES = {".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def imports(module):
    package = f"hvd_compress.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    modules = [module for module in MODULES if layer_of(module) == layer]
    assert modules
    for module in modules:
        for name in imports(module):
            top, _, rest = name.partition(".")
            if (module, name) == UPWARD:
                continue
            if top == "hvd_compress":
                assert LAYERS.index(theirs := layer_of(rest)) <= LAYERS.index(layer), (module, name)
                assert len({layer, theirs} & CLIENTS) < 2, (module, name)
            else:
                assert module.startswith(ALLOWED.get(top, "")), (module, name)
