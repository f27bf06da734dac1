"""Compiles what the back end launches, for a GPU that is not there, and prints it as JSON.

python -m tests.kernels.compile_triton cuda 90 32
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hvd_compress.codecs import formats_of
from hvd_compress.kernels import Table, Tensors, make_pieces
from hvd_compress.kernels.triton import checks, kernels
from tests.support import make

CODECS = ["onebit", "sketch", "quantize-4", "dithering-natural", "powersgd"]


class AbsentDriver:
    def __init__(self, backend, architecture, warp_size):
        number = int(architecture) if backend == "cuda" else architecture
        self.target = GPUTarget(backend, number, int(warp_size))

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    triton.runtime.driver.set_active(driver := AbsentDriver(*sys.argv[1:]))
    built, options = {}, kernels.options(driver.target.warp_size)

    def launch(kernel, count, *arguments):
        compiled = kernel.warmup(*arguments, grid=(count,), **options)
        built[id(compiled)] = compiled

    kernels.INTERPRETED = True  # This lets it take CPU tensors.
    back_end = kernels.TritonKernels(torch.device("cpu"))
    back_end._launch = launch
    for name in CODECS:
        for trial in checks.trials_of(formats_of(make(name).codec)).values():
            list(trial(back_end))
    first = len(built)
    form = make("onebit").codec.traits.format
    for step, size, ranks in ((0, 1, 1), (1, 16, 16), (2**31, 4096, 3), (8, 70_001, 2)):
        tensors = Tensors([size])
        tensors.step, tensors.loss_scale, tensors.factor = step, 2**ranks, ranks
        tensors.bind("gradient", [0], [torch.zeros(size, dtype=torch.bfloat16)])
        table = Table(tensors, make_pieces(size=size, length=form.payload_size(size, 0)))
        rows = torch.zeros(ranks, table.payload_bytes, dtype=torch.uint8)
        back_end.encode(form, table, rows[0])
        back_end.recode(form, table, rows, rows[0].clone())
        back_end.decode(form, table, rows)
    report = [
        {
            "name": compiled.name,
            "binary": len(compiled.kernel),
            "shared": compiled.metadata.shared,
            "inexact": re.findall(r"\S*\.(?:ftz|approx|full)\S*", compiled.asm.get("ptx", "")),
        }
        for compiled in built.values()
    ]
    print(json.dumps({"kernels": report, "again": len(built) - first}))


if __name__ == "__main__":
    main()
