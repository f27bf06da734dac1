"""Runs the tests' NumPy tables through the Triton kernels: on a GPU, or else interpreted."""

import numpy as np
import torch

import tests.interpreter  # noqa: F401
from hvd_compress.kernels import Native, Table
from hvd_compress.kernels.triton import INTERPRETED, TritonKernels
from tests.support import assert_same_bits

DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
NATIVE, TRITON = Native(1), TritonKernels(DEVICE)


def moved(array):
    """A copy on the device, which starts one element past an allocation's start."""
    if array.dtype == np.uint8:
        return torch.tensor(array, device=DEVICE)
    raw = torch.tensor(np.append(array[:1], array).view(np.uint8), device=DEVICE)
    return raw.view(getattr(torch, array.dtype.name))[1:]


def on_host(value):
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.is_floating_point() else value).cpu().numpy()


def aligned(table, kernels=NATIVE):
    """The table for this back end, with payloads that start on multiples of 4 bytes."""
    pieces, tensors, seconds = table.pieces, table.tensors, table.second_residuals
    room = (pieces["length"] + 7) // 4 * 4
    pieces["start"] = np.cumsum(room) - room + 4
    if kernels is not NATIVE:
        twins = {}
        for column, arrays in {name: list(a) for name, a in tensors.arrays.items()}.items():
            bound = {
                i: twins.setdefault(id(a), (a, moved(a)))[1]
                for i, a in enumerate(arrays)
                if a is not None
            }
            tensors.bind(column, list(bound), list(bound.values()))
        seconds = [None if array is None else moved(array) for array in seconds]
        tensors.squares = None if tensors.squares is None else moved(tensors.squares)
    result = Table(tensors, pieces)
    if seconds[0] is not None:
        result.bind_second_residuals(seconds)
    return result


def agree(make_table, work):
    """Run `work(kernels, table)` in C and in Triton, and compare all that it leaves."""
    outcomes = []
    for kernels in (NATIVE, TRITON):
        table = aligned(make_table(), kernels)
        result = work(kernels, table)
        arrays = [a for c in table.tensors.arrays.values() for a in c] + table.second_residuals
        arrays.append(table.tensors.squares)
        left = [on_host(a).astype(np.float32) for a in arrays if a is not None]
        outcomes.append([on_host(result), *left])
    for wanted, got in zip(*outcomes):
        assert_same_bits(got, wanted)
    return outcomes[1][0]


def room_for(kernels, table):
    return kernels.zeros(-(-table.payload_bytes // 4) * 4, "uint8")


def encode(form):
    def work(kernels, table):
        kernels.encode(form, table, payload := room_for(kernels, table))
        return payload

    return work


def recode(form, payloads):
    def work(kernels, table):
        reply = room_for(kernels, table)
        kernels.recode(form, table, kernels.adopt(np.stack(payloads)), reply)
        return reply

    return work


def decode(form, payloads):
    def work(kernels, table):
        return bool(kernels.decode(form, table, kernels.adopt(np.stack(payloads))))

    return work
