"""The seams go in whatever the order of imports, and only into the Horovod that they know."""

import sys

import pytest

from tests.support import ROOT, assert_learns_digits, run

STEP = """
hvd.init()
weight = torch.zeros(3, requires_grad=True)
hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), compression=compression).step()
print("steps:", compression.stats().steps, "tensorflow" in sys.modules)
"""
OURS = "import sys, hvd_compress; compression = hvd_compress.OneBit()"
THEIRS = "import torch, horovod.torch as hvd"


def python(program, **how):
    return run([sys.executable, "-c", program], **how).stdout


@pytest.mark.parametrize("imports", [(OURS, THEIRS), (THEIRS, OURS)], ids=["ours", "theirs"])
def test_either_may_come_first(imports):
    assert "steps: 1 False" in python("\n".join([*imports, STEP]))


def test_the_keras_modules_may_come_in_any_order():
    modules = "horovod.tensorflow.keras", "hvd_compress.keras", "hvd_compress.tensorflow"
    run([sys.executable, ROOT / "tests" / "launches" / "import_orders.py", *modules])


def test_a_compressor_needs_no_framework():
    loaded = python(f"{OURS}; print(*sys.modules)").split()
    assert not {"torch", "tensorflow", "keras", "horovod"} & set(loaded)


def test_an_unknown_horovod_is_refused():
    program = f"""
{THEIRS}
import horovod, hvd_compress, pytest
horovod.__version__ = "0.29.0"
with pytest.raises(RuntimeError, match="horovod 0.29.0.*install-horovod"):
    hvd_compress.OneBit()
horovod.__version__ = "0.28.1"
del horovod.torch.optimizer._DistributedOptimizer._register_hooks
with pytest.raises(RuntimeError, match="horovod 0.28.1.*_register_hooks is missing"):
    hvd_compress.OneBit()
print("refused")
"""
    assert "refused" in python(program)


def test_the_ddp_example_runs_where_horovod_cannot_be_imported(tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError")
    rendezvous = "--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:0", "--local-addr"
    command = ["torchrun", *rendezvous, "localhost", "--nproc-per-node", 2]
    example = ROOT / "examples" / "train_ddp.py", "--epochs", 2
    done = run([*command, *example], PYTHONPATH=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert "onebit, gather" in done.stdout and "Test accuracy" in done.stdout


def test_the_example_of_average_learns_the_digits():
    assert_learns_digits(2, "average", 85)
