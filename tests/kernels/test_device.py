"""The back end in torch operations speaks the C library's wire format, on the CPU and on CUDA."""

import numpy as np
import pytest
import torch

from hvd_compress import Context
from hvd_compress.codecs import bucket_of
from hvd_compress.kernels import Native
from hvd_compress.kernels.arrays import to_host
from hvd_compress.kernels.torch import TorchKernels
from tests.support import CONFIGS, assert_same_bits, make, normal

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
SHAPE = (70, 1001)
CONTEXT = Context("w", 0, SHAPE, step=3, rank=1)


def fed_bucket(codec, kernels, x, residual):
    bucket = bucket_of(codec, kernels, x, CONTEXT)
    tensors = bucket.table.tensors
    tensors.bind("residual", [0], [residual])
    tensors.rows["residual_scale"], tensors.feedback_rate = 0.5, codec.traits.feedback_rate
    return bucket, kernels.zeros(codec.payload_size(len(x), CONTEXT), "uint8")


def encode(codec, kernels, x):
    residual = kernels.adopt(normal(x.size, 1))
    bucket, payload = fed_bucket(codec, kernels, kernels.adopt(x), residual)
    codec.encode_bucket(bucket, payload)
    return to_host(payload), to_host(residual)


def decode(codec, kernels, payload, size):
    out = kernels.empty(size)
    bucket = bucket_of(codec, kernels, out, CONTEXT)
    codec.decode_bucket(bucket, kernels.adopt(payload)[None])
    assert bucket.finite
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
    bucket, payload = fed_bucket(codec, kernels, kernels.empty(70_070), kernels.empty(70_070))
    codec.encode_bucket(bucket, payload)
    codec.decode_bucket(bucket, torch.stack([payload] * 2))
    assert bucket.finite.is_meta


@needs_cuda
@pytest.mark.parametrize("name", CONFIGS)
def test_coding_on_cuda_does_not_synchronise(name):
    codec, kernels = make(name).codec, TorchKernels(torch.device("cuda"))
    x, residual = kernels.adopt(normal(SHAPE).ravel()), kernels.zeros(70_070)
    bucket, payload = fed_bucket(codec, kernels, x, residual)
    torch.cuda.set_sync_debug_mode("error")
    try:
        codec.encode_bucket(bucket, payload)
        codec.decode_bucket(bucket, payload[None])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert bucket.finite
