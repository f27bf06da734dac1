"""The kernels in C. This is the only importer of the cffi module.

Every dtype and length is checked here, before a pointer is passed. cffi releases the GIL.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ._native import ffi, lib
from .formats import WIDTHS, Array, CorruptPayload, Format, LowRankFormat, SparseFormat
from .reference import Kernels
from .table import Table

# A pointer of cffi's, which has no types of its own.
Pointer = Any

_ISA_NAMES = ("scalar", "avx2", "avx512", "neon")
_DTYPES = {name: code for code, name in enumerate(WIDTHS)}
# BLAS libraries keep a product of up to this many multiplications on the calling thread.
_SERIAL_PRODUCT = 1 << 18


def instruction_sets() -> list[str]:
    """The variants that this processor runs, slowest first."""
    return [name for code, name in enumerate(_ISA_NAMES) if lib.hvdc_isa_supported(code)]


def has_openmp() -> bool:
    return bool(lib.hvdc_has_openmp())


@functools.cache
def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # No container quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, -(-quota // period))
    return cores or 1


def default_threads(local_ranks: int = 1) -> int:
    """OMP_NUM_THREADS if it is set, else one rank's share of the cores that we may use."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(1, int(setting) if setting.isdigit() else _cores() // local_ranks)


def _pointer(ctype: str, array: np.ndarray, size: int, writable: bool = False) -> Pointer:
    wanted = np.float32 if ctype == "float" else np.uint8
    if array.dtype != wanted or array.size < size:
        raise ValueError(f"expected {size} values of {ctype}, got {array.size} of {array.dtype}")
    return ffi.from_buffer(f"{ctype}[]", array, writable)


def _finite(status: int) -> bool:
    if status & lib.HVDC_CORRUPT:
        raise CorruptPayload("corrupt payload: a scale, level or position is out of range")
    return not status


@functools.cache
def _format(form: Format) -> Pointer:
    fields = {name: getattr(form, name) for name, _ in ffi.typeof("hvdc_format").fields}
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = getattr(lib, f"HVDC_{value.upper()}")
    return ffi.new("hvdc_format[1]", [fields])


class Native(Kernels):
    """Runs on `threads` threads with the instruction set `isa`.

    The default is HVD_COMPRESS_ISA if that is set, else the fastest that the processor has.
    """

    lib = lib
    available = staticmethod(instruction_sets)

    def __init__(self, threads: int = 1, isa: str | None = None) -> None:
        available = self.available()
        self.isa = (isa or os.environ.get("HVD_COMPRESS_ISA") or available[-1]).strip().lower()
        if self.isa not in available:
            raise ValueError(
                f"this processor cannot run the instruction set {self.isa!r}; "
                f"set HVD_COMPRESS_ISA to one of {', '.join(available)}, or unset it"
            )
        self.threads = threads
        self._cpu = ffi.new("hvdc_cpu[1]", [(_ISA_NAMES.index(self.isa), threads)])

    def encode(self, form: Format, table: Table, payload: Array) -> None:
        out = _pointer("uint8_t", payload, table.payload_bytes, True)
        self._code(self.lib.hvdc_encode, form, table, ["gradient"], out)

    def recode(self, form: Format, table: Table, payloads: Array, reply: Array) -> None:
        out = _pointer("uint8_t", reply, table.payload_bytes, True)
        received = self._payloads(payloads, table.payload_bytes)
        self._code(self.lib.hvdc_recode, form, table, [], received, out)

    def decode(self, form: Format, table: Table, payloads: Array) -> bool:
        needed = ["mean"] if isinstance(form, SparseFormat) else []
        received = self._payloads(payloads, table.payload_bytes)
        return self._code(self.lib.hvdc_decode, form, table, needed, received)

    def accumulate(self, table: Table) -> bool:
        return not self.lib.hvdc_accumulate(self._cpu, self._table(table, "gradient"))

    def checksum(self, table: Table) -> None:
        self.lib.hvdc_checksum(self._cpu, self._table(table, "gradient"))

    def advance_decay(self, table: Table, undo: bool = False) -> None:
        self.lib.hvdc_advance_decay(self._cpu, self._table(table), undo)

    def find_woken(self, table: Table) -> bool:
        bound = self._table(table, "gradient", "silent", "woken")
        return bool(self.lib.hvdc_find_woken(self._cpu, bound))

    def zero_silent(self, table: Table) -> None:
        self.lib.hvdc_zero_silent(self._cpu, self._table(table, "mean", "silent"))

    def sample_squares(self, table: Table, payload: Array) -> None:
        table.check_lines()
        out = _pointer("uint8_t", payload, table.payload_bytes, True)
        self.lib.hvdc_sample_squares(self._cpu, self._table(table), out)

    def narrow(self, dtype: str, x: Array, payload: Array) -> None:
        n = x.size
        out = _pointer("uint8_t", payload, n * WIDTHS[dtype], True)
        self.lib.hvdc_narrow(self._cpu, _DTYPES[dtype], _pointer("float", x, n), n, out)

    def mean(self, dtype: str, rows: Array, start: int, out: Array) -> bool:
        n = out.size
        received = self._payloads(rows, start + n * WIDTHS[dtype])
        target = _pointer("float", out, n, True)
        return not self.lib.hvdc_mean(self._cpu, _DTYPES[dtype], received, start, n, target)

    def orthonormalize(self, rows: Array) -> None:
        self.lib.hvdc_orthonormalize(_pointer("float", rows, rows.size, True), *rows.shape)

    def matmul(self, factor: Array, matrix: Array, transpose: bool) -> Array:
        # NumPy's BLAS would start a thread for every core on every rank, and sum in an order that
        # depends on their number. It keeps small panels on this thread, and skips packing them.
        rank, (height, width) = len(factor), matrix.shape
        rows = max(1, _SERIAL_PRODUCT // (rank * width))
        panels = [slice(top, top + rows) for top in range(0, height, rows)]
        if transpose:
            return np.concatenate([matrix[panel] @ factor.T for panel in panels]).T
        total = factor[:, panels[0]] @ matrix[panels[0]]
        for panel in panels[1:]:
            total += factor[:, panel] @ matrix[panel]
        return total

    def _code(
        self,
        kernel: Callable[..., int],
        form: Format,
        table: Table,
        needed: list[str],
        *buffers: Pointer,
    ) -> bool:
        if isinstance(form, LowRankFormat) and kernel != self.lib.hvdc_decode:
            raise ValueError(f"{form} cannot be encoded")
        table.check(form)
        arguments, scratch = (self._cpu, _format(form), self._table(table, *needed)), ffi.NULL
        if isinstance(form, SparseFormat):
            words = np.empty(self.lib.hvdc_scratch_words(*arguments), np.uint64)
            scratch = ffi.from_buffer("uint64_t[]", words)
        return _finite(kernel(*arguments, *buffers, scratch))

    def _table(self, table: Table, *needed: str) -> Pointer:
        """`table` must outlive the result. Each of its tensors must have the `needed` arrays."""
        table.check(None, *needed)
        tensors, checksums = table.tensors, table.checksums
        fields = (
            ffi.from_buffer("hvdc_tensor[]", tensors.rows.view(np.uint8)),
            ffi.from_buffer("hvdc_piece[]", table.pieces.view(np.uint8)),
            len(table.pieces),
            ffi.from_buffer("float *[]", table.second_addresses),
            ffi.NULL if checksums is None else ffi.from_buffer("uint64_t[]", checksums),
            ffi.NULL if tensors.squares is None else ffi.from_buffer("double[]", tensors.squares),
            table.counter % (1 << 64),
        )
        numbers = tensors.mu, tensors.feedback_rate, tensors.loss_scale, tensors.factor
        return ffi.new("hvdc_table[1]", [(*fields, *numbers)])

    def _payloads(self, rows: np.ndarray, needed: int) -> Pointer:
        """`rows` must outlive the result."""
        count, stride = rows.shape
        if not count or stride < needed:
            raise CorruptPayload(f"truncated payload: {stride} bytes where {needed} are needed")
        return ffi.new("hvdc_payloads[1]", [(_pointer("uint8_t", rows, rows.size), stride, count)])
