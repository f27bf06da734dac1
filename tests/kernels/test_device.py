"""The back end in torch operations speaks the C library's wire format, on the CPU and on CUDA."""

import numpy as np
import pytest
import torch

from hvd_compress import Context
from hvd_compress.kernels import Native
from hvd_compress.kernels.arrays import to_host
from hvd_compress.torch.kernels import TorchKernels
from tests.support import CONFIGS, assert_same_bits, make, normal

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
SHAPE = (70, 1001)
CONTEXT = Context("w", 0, SHAPE, step=3, rank=1)


def encode(codec, kernels, x):
    x, residual = kernels.adopt(x), kernels.adopt(normal(x.size, 1))
    payload = kernels.zeros(codec.payload_size(len(x), CONTEXT), "uint8")
    codec._encode(kernels, x, residual, 0.5, codec._release, payload, CONTEXT)
    return to_host(payload), to_host(residual)


def decode(codec, kernels, payload, size):
    out = kernels.empty(size)
    assert codec._decode(kernels, kernels.adopt(payload)[None], 0, out, CONTEXT)
    return to_host(out)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_each_back_end_decodes_the_others_payloads(name, device):
    codec, x = make(name).codec, normal(SHAPE).ravel()
    back_ends = Native(), TorchKernels(torch.device(device))
    ours, theirs = (encode(codec, kernels, x) for kernels in back_ends)
    for payload, residual in (ours, theirs):
        for kernels in back_ends:
            sent = decode(codec, kernels, payload, x.size)
            np.testing.assert_allclose(sent + residual, x + normal(x.size, 1) / 2, atol=1e-5)
    if codec.name != "powersgd":  # Its products are summed by each one's own BLAS.
        assert_same_bits(theirs[0], ours[0])


@pytest.mark.parametrize("name", CONFIGS)
def test_coding_never_reads_a_value_back_to_the_host(name):
    """Tensors on the meta device have no values, so any attempt raises."""
    codec, kernels = make(name).codec, TorchKernels(torch.device("meta"))
    x, residual = kernels.empty(70_070), kernels.empty(70_070)
    payload = kernels.empty(codec.payload_size(len(x), CONTEXT), "uint8")
    codec._encode(kernels, x, residual, 0.5, codec._release, payload, CONTEXT)
    assert codec._decode(kernels, torch.stack([payload] * 2), 0, x, CONTEXT).is_meta


@needs_cuda
@pytest.mark.parametrize("name", CONFIGS)
def test_coding_on_cuda_does_not_synchronise(name):
    codec, kernels = make(name).codec, TorchKernels(torch.device("cuda"))
    x, residual = kernels.adopt(normal(SHAPE).ravel()), kernels.zeros(70_070)
    payload = kernels.zeros(codec.payload_size(len(x), CONTEXT), "uint8")
    torch.cuda.set_sync_debug_mode("error")
    try:
        codec._encode(kernels, x, residual, 0.5, codec._release, payload, CONTEXT)
        finite = codec._decode(kernels, payload[None], 0, x, CONTEXT)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert finite
