"""A change to a private name of another package is found, and reported against that package."""

import ast
import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from hvd_compress import seams
from hvd_compress.seams import internals
from hvd_compress.seams.internals import Has, Uses
from tests.support import ROOT

#: These belong to Horovod, whose one release `seams` insists on, or to Python.
PINNED = """
    _DistributedGradientTape _make_allreduce_grads_fn _make_broadcast_group_fn _allreduce_grads
    _local_vars _basics _get_process_set_ids_and_ranks _register_hooks
    _should_synchronize _synchronized _parameter_names _handle_map _alltoall_async _async
    _allgather_async _replace _asdict _FabricModule
"""
#: The first FSDP is refused. Its prefix is only taken out of stored names.
UNUSED = "_fsdp_wrapped_module"


def private_names():
    """Those that the package reads or names in a string, but defines nowhere."""
    files = set((ROOT / "hvd_compress").rglob("*.py")) - {Path(internals.__file__)}
    used, defined = set(), set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
    return {name for name in used - defined if re.fullmatch(r"_[a-zA-Z]\w*", name)}


def test_every_private_name_is_in_the_table():
    listed = {
        word
        for needs in internals.NEEDS.values()
        for n in needs
        for word in " ".join(n[:2]).split()
    }
    ours = {"_for_group", "_steps", "_hvd_compress"}
    ours |= {f"_hvd_compress_{name}" for name in ("commits", "gain", "scale")}
    assert private_names() - listed - ours == {*PINNED.split(), UNUSED}


@pytest.mark.parametrize("front_end", ["horovod.torch", "ddp", "fsdp"])
def test_the_installed_torch_has_what_is_needed_and_a_loss_is_found(front_end, monkeypatch):
    internals.check(front_end, "torch")
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(RuntimeError, match=r"know torch 2\..*_C lacks _current_autograd_node"):
        internals.check(front_end, "torch")


@pytest.mark.parametrize(
    ("front_end", "owner", "method", "fault"),
    [
        (
            "local steps under ddp",
            DistributedDataParallel,
            "_default_broadcast_coalesced",
            "uses _dis",
        ),
        ("ddp", DistributedDataParallel, "__init__", "Parallel lacks _use_python_reducer"),
    ],
)
def test_a_name_that_a_method_has_dropped_is_found(front_end, owner, method, fault, monkeypatch):
    monkeypatch.setattr(owner, method, lambda self: None)
    with pytest.raises(RuntimeError, match=rf"know torch .*{fault}.*pip install 'torch==2\."):
        internals.check(front_end, "torch")


@pytest.mark.parametrize(
    ("need", "fault"),
    [
        (Has("nn.Module", "forward training"), None),
        (Has("nn.Module", "absent", since=(99, 0)), None),
        (Has("nn.Module", "absent", since=(2, 0)), "Module lacks absent"),
        (Has("nn.Absent", "forward"), r"torch\.nn\.Absent is missing"),
        (Uses("nn.Module.eval", "train"), None),
        (Uses("nn.Module.eval", "forward"), "eval no longer uses forward"),
    ],
)
def test_each_kind_of_row(need, fault, monkeypatch):
    monkeypatch.setitem(internals.NEEDS, "row", (need,))
    if fault is None:
        assert internals.check("row", "torch") is None
    else:
        with pytest.raises(RuntimeError, match=fault):
            internals.check("row", "torch")


def test_a_transformers_without_jit_checkpoints_is_told_which_release_to_install(monkeypatch):
    internals.check("transformers", "transformers")
    monkeypatch.setitem(sys.modules, "transformers.trainer_jit_checkpoint", None)
    monkeypatch.setattr(sys.modules["transformers"], "trainer_jit_checkpoint", None)
    source = importlib.util.find_spec("hvd_compress.torch.trainers.hugging_face")
    source.loader.exec_module(importlib.util.module_from_spec(source))
    with pytest.raises(RuntimeError, match=r"is missing.*pip install 'transformers==5"):
        internals.check("transformers", "transformers")


def test_a_seam_blames_the_package_of_its_class_and_not_horovod():
    subclass = types.new_class("Scaler", (torch.amp.GradScaler,))
    with pytest.raises(RuntimeError, match=r"know torch .*Scaler\.step is missing") as caught:
        seams.wrap(subclass, "step", "another_parameter")
    assert "orovod" not in str(caught.value)
