"""The binding: how it chooses an instruction set and threads, and what it refuses."""

import os
import sys

import numpy as np
import pytest

from hvd_compress import OneBit
from hvd_compress.kernels import (
    FLOATS,
    BlockFormat,
    Native,
    Table,
    Tensors,
    default_threads,
    instruction_sets,
    make_pieces,
)
from hvd_compress.kernels.native import ffi, lib
from hvd_compress.kernels.table import CHUNK, PIECE, TENSOR
from tests.support import normal, run

from .tables import laid_out, single


def test_the_environment_forces_an_instruction_set(monkeypatch):
    monkeypatch.delenv("HVD_COMPRESS_ISA", raising=False)
    assert Native().isa == instruction_sets()[-1]
    monkeypatch.setenv("HVD_COMPRESS_ISA", " Scalar")
    assert Native().isa == "scalar"
    monkeypatch.setenv("HVD_COMPRESS_ISA", "sse9")
    with pytest.raises(ValueError, match="HVD_COMPRESS_ISA to one of scalar"):
        OneBit()


def test_threads_fit_a_ranks_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cores = default_threads()
    assert 1 <= cores <= len(os.sched_getaffinity(0))
    assert default_threads(local_ranks=16) == max(1, cores // 16)
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert default_threads(local_ranks=16) == 5


@pytest.mark.parametrize(
    "residual", [np.zeros(9, np.float32), np.zeros(10), np.zeros(20, np.float32)[::2]]
)
def test_no_pointer_is_passed_to_a_wrong_buffer(residual):
    with pytest.raises(ValueError):
        Tensors([10]).bind("residual", [0], [residual])


def test_no_kernel_runs_on_a_table_that_would_take_it_out_of_bounds():
    table, payload = single(FLOATS, normal(10)), np.zeros(43, np.uint8)
    with pytest.raises(ValueError, match="outside its tensor"):
        Table(table.tensors, make_pieces(offset=1, size=10))
    with pytest.raises(ValueError, match="expected 43"):
        Native().encode(FLOATS, table, payload[1:])
    with pytest.raises(ValueError, match="do not take 40 bytes"):
        Native().encode(BlockFormat("sign", "mean", 1), table, payload)
    table.tensors.unbind("gradient")
    with pytest.raises(ValueError, match="has no gradient"):
        Native().encode(FLOATS, table, payload)
    assert not payload.any()


@pytest.mark.parametrize(("dtype", "struct"), [(TENSOR, "hvdc_tensor"), (PIECE, "hvdc_piece")])
def test_rows_have_the_layout_of_the_c_structs(dtype, struct):
    offsets = {name: field.offset for name, field in ffi.typeof(struct).fields}
    assert {name: dtype.fields[name][1] for name in dtype.names} == offsets
    assert (dtype.itemsize, CHUNK) == (ffi.sizeof(struct), lib.HVDC_CHUNK)


def test_bytes_do_not_depend_on_flushing_denormals():
    import torch

    x = normal(1000) * np.float32(1e-39)
    payloads = np.zeros((2, 4000), np.uint8)
    for flush, payload in zip((True, False), payloads):
        torch.set_flush_denormal(flush)
        Native().mean("float32", np.stack([x, x]).view(np.uint8), 0, payload.view(np.float32))
    assert payloads[0].any() and (payloads[0] == payloads[1]).all()


def test_more_than_two_billion_values():
    """Untouched zero pages take no memory, so this needs only the payload's 280 MB."""
    form, x = BlockFormat("sign", "mean", 1), np.zeros(2**31 + 1024, np.float32)
    x[-512:] = -2
    tensors = Tensors([x.size])
    tensors.bind("gradient", [0], [x])
    table = laid_out(form, tensors, size=x.size)
    payload = np.empty(table.payload_bytes, np.uint8)
    Native(2).encode(form, table, payload)
    tail = OneBit(rotate=False).codec.decode(payload[-form.payload_size(1024) :], 1024)
    np.testing.assert_array_equal(tail, x[-1024:])


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["torch, hvd_compress", "hvd_compress, torch"])
def test_openmp_works_beside_torchs_own_in_both_import_orders(modules):
    program = f"""
import {modules}
x = torch.randn(1 << 20).mul(2).numpy()
one, four = (hvd_compress.OneBit(threads=n).codec.encode(x) for n in (1, 4))
print((one == four).all(), torch.ones(1 << 20).sum().item())
"""
    assert "True 1048576.0" in run([sys.executable, "-c", program]).stdout
