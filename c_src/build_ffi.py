"""The cffi build of `hvd_compress.kernels._native`, run by setup.py."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from cffi import FFI

SOURCE = Path("c_src")
# Contracted or reassociated arithmetic would make the bytes depend on the processor.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"]


def openmp_flags() -> list[str]:
    """`-fopenmp` if the compiler can link it and HVD_COMPRESS_OPENMP=0 does not forbid it."""
    if os.environ.get("HVD_COMPRESS_OPENMP") != "0":
        compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
        program = b"#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n"
        with tempfile.TemporaryDirectory() as scratch:
            command = [*compiler, "-fopenmp", "-x", "c", "-", "-o", f"{scratch}/probe"]
            if subprocess.run(command, input=program, capture_output=True).returncode == 0:
                return ["-fopenmp"]
    print("hvd_compress: building without OpenMP; kernels will use one thread", file=sys.stderr)
    return []


header = (SOURCE / "hvdc.h").read_text().splitlines()
openmp = openmp_flags()
ffi = FFI()
ffi.cdef("\n".join(line for line in header if not line.startswith("#")))
ffi.set_source(
    "hvd_compress.kernels._native",
    '#include "hvdc.h"',
    sources=sorted(map(str, SOURCE.glob("*.c"))),
    depends=sorted(map(str, SOURCE.glob("*.h"))),
    include_dirs=[str(SOURCE)],
    libraries=["m"],
    extra_compile_args=FLAGS + openmp,
    extra_link_args=openmp,
    py_limited_api=True,
)
