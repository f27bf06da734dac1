"""Imports run one way, and only the front ends import a framework."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "hvd_compress"
#: A layer may import only those before it.
LAYERS = [
    *(
        "_version",
        "validation",
        "internals",
        "signals",
        "stats",
        "topology",
        "kernels",
        "groups",
        "codecs",
    ),
    *("options", "state", "reducers", "engine", "seams", "compressors", "registry", "checkpoint"),
    *("suite", "elastic"),
    *("torch", "tensorflow", "keras", "cli", "__init__"),
]
ALLOWED = {
    "torch": {"torch", "cli"},
    "triton": {"torch"},
    "tensorflow": {"tensorflow", "keras", "cli"},
    "horovod": {"elastic", "torch", "tensorflow", "keras", "cli"},
}


def imports(path):
    """The top-level names that a file imports: ours as layers, with a dot before them."""
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ("." * bool(node.level) + name.split(".")[0] for name in names)


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.glob("*.py")} | {*LAYERS}))
def test_imports(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files and layer in LAYERS
    for name in {name for path in files for name in imports(path)}:
        if name.startswith("."):
            assert LAYERS.index(name[1:]) <= LAYERS.index(layer), name
            assert (layer, name) not in {("tensorflow", ".torch"), ("keras", ".torch")}
        else:
            assert layer in ALLOWED.get(name, {layer}), name
