"""What the interpreter would hide: races between programs, and accesses out of bounds."""

import collections
import gc

import numpy as np
import pytest
import torch

from benchmarks.device import accesses
from hvd_compress.codecs import formats_of
from hvd_compress.kernels import Table, Tensors, make_pieces
from hvd_compress.kernels.triton import INTERPRETED, TritonKernels, checks, programs
from tests.support import assert_same_bits, make, normal

from .on_device import DEVICE, NATIVE, TRITON, on_host

interpreted = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter shows accesses")


class Audited(TritonKernels):
    """Checks each launch. Atomic adds may meet each other, but nothing else."""

    def _launch(self, kernel, count, *arguments):
        seen = collections.defaultdict(list)

        def note(kind, program, addresses, width):
            touched = (addresses.astype(np.int64)[:, None] + np.arange(width)).ravel()
            assert not (addresses % width).any(), "an access is not aligned"
            assert kind == "read" or len(np.unique(touched)) == len(touched), "lanes collide"
            seen[kind, program].append(touched)

        with accesses(note):
            super()._launch(kernel, count, *arguments)
        touched = {key: np.unique(np.concatenate(parts)) for key, parts in seen.items()}
        for (kind, program), own in touched.items():
            for (other_kind, other), theirs in touched.items():
                if (program != other and "write" in (kind, other_kind)) or (kind, other_kind) == (
                    "add",
                    "read",
                ):
                    assert not len(np.intersect1d(own, theirs, True)), f"{kind} meets {other_kind}"
        assert_within_tensors(np.concatenate(list(touched.values())))


def assert_within_tensors(addresses):
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu]
    outside = np.ones(len(addresses), bool)
    for start, size in {
        (s.data_ptr(), s.nbytes()) for s in map(torch.Tensor.untyped_storage, tensors)
    }:
        outside &= (addresses < start) | (addresses >= start + size)
    assert not outside.any(), "an access is out of bounds"


@pytest.fixture
def audited():
    gc.collect()
    gc.freeze()  # So that only the test's own tensors are searched, and count as bounds.
    yield Audited(DEVICE)
    gc.unfreeze()


@interpreted
@pytest.mark.parametrize(
    "name", ["onebit", "quantize-2", "quantize-8", "dithering", "bf16", "topk", "powersgd"]
)
@pytest.mark.slow
def test_no_program_touches_what_another_writes_or_leaves_its_arrays(name, audited):
    assert not checks.failures(audited, checks.trials_of(formats_of(make(name).codec)))


@interpreted
def test_the_audit_sees_a_race_and_an_overrun(audited):
    x = torch.ones(3 * 4096)
    address = x.data_ptr()
    with pytest.raises(AssertionError, match="meets"):
        audited._launch(programs.narrow, 2, address, 2 * 4096, address + 4 * 4096, 0)
    with pytest.raises(AssertionError, match="out of bounds"):
        audited._launch(programs.narrow, 1, address + 4 * 2 * 4096 + 4, 4096, address, 0)


@pytest.mark.parametrize("name", ["onebit", "fp16"])
def test_offsets_beyond_32_bits(name):
    """The arrays take gigabytes of addresses, of which a few pages are touched."""
    form, far, size, outcomes = make(name).codec.traits.format, 2**31 + 512, 700, []
    for kernels, offset in ((NATIVE, 0), (TRITON, far)):
        where = getattr(kernels, "device", "cpu")
        gradient = torch.empty(offset + size, dtype=torch.float16, device=where)
        gradient[offset:] = torch.from_numpy(normal(size))
        tensors = Tensors([len(gradient)])
        tensors.bind("gradient", [0], [gradient])
        length = form.payload_size(size, 0)
        pieces = make_pieces(
            size=size, offset=offset, start=offset, length=length, first_block=2**23 + 1
        )
        table, payload = Table(tensors, pieces), kernels.empty(offset + length, "uint8")
        kernels.encode(form, table, payload)
        assert kernels.decode(form, table, payload[None])
        outcomes.append([on_host(payload[offset:]), on_host(gradient[offset:])])
    for wanted, got in zip(*outcomes):
        assert_same_bits(got, wanted)
