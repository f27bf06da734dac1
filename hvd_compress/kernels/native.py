"""The kernels in C. This is the only importer of the cffi module.

Every dtype and length is checked here, before a pointer is passed. cffi releases the GIL.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from ._native import ffi, lib
from .formats import WIDTHS, Array, BlockFormat, CorruptPayload, position_layout
from .portable import Kernels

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


def _pointer_maker(ctype: str, dtype: type) -> Any:
    array_type, wanted, from_buffer = ffi.typeof(ctype + "[]"), np.dtype(dtype), ffi.from_buffer

    def pointer(array: np.ndarray | None, size: int, writable: bool = False) -> Any:
        if array is None:
            return ffi.NULL
        if array.dtype != wanted or array.size != size:
            raise ValueError(
                f"expected {size} values of {wanted}, got {array.size} of {array.dtype}"
            )
        return from_buffer(array_type, array, writable)

    return pointer


_floats = _pointer_maker("float", np.float32)
_bytes = _pointer_maker("uint8_t", np.uint8)
_positions = _pointer_maker("int64_t", np.int64)
_words = _pointer_maker("uint64_t", np.uint64)


def _columns(rows: np.ndarray, start: int, length: int) -> tuple[Any, int, int, int]:
    count, stride = rows.shape
    if not count or not 0 <= start <= stride - length:
        raise CorruptPayload(f"truncated payload: {stride - start} bytes where {length} are needed")
    return _bytes(rows, count * stride), start, stride, count


def _finite(status: int) -> bool:
    if status & lib.HVDC_CORRUPT:
        raise CorruptPayload("corrupt payload: a scale, level or position is out of range")
    return not status


@functools.cache
def _format(form: BlockFormat) -> Any:
    scheme, scale = (getattr(lib, f"HVDC_{name.upper()}") for name in form[:2])
    return ffi.new("hvdc_format[1]", [(scheme, scale, *form[2:])])


def _check_count(size: int, k: int) -> None:
    if not 0 < k <= size:
        raise ValueError(f"cannot choose {k} of {size} positions")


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

    def encode_blocks(
        self,
        form: BlockFormat,
        key: int,
        first_block: int,
        x: Array,
        residual: Array | None,
        carry: float,
        release: float,
        payload: Array,
    ) -> None:
        n = x.size
        self.lib.hvdc_encode_blocks(
            self._cpu, _format(form), key, first_block, _floats(x, n), _floats(residual, n, True),
            carry, release, n, _bytes(payload, form.payload_size(n), True),
        )  # fmt: skip

    def decode_blocks(
        self, form: BlockFormat, key: int, first_block: int, rows: Array, start: int, out: Array
    ) -> bool:
        n = out.size
        columns = _columns(rows, start, form.payload_size(n))
        return _finite(
            self.lib.hvdc_decode_blocks(
                self._cpu, _format(form), key, first_block, *columns, n, _floats(out, n, True)
            )
        )

    def narrow(self, dtype: str, x: Array, payload: Array) -> None:
        n = x.size
        out = _bytes(payload, n * WIDTHS[dtype], True)
        self.lib.hvdc_narrow(self._cpu, _DTYPES[dtype], _floats(x, n), n, out)

    def mean(self, dtype: str, rows: Array, start: int, out: Array) -> bool:
        n = out.size
        columns = _columns(rows, start, n * WIDTHS[dtype])
        return not self.lib.hvdc_mean(self._cpu, _DTYPES[dtype], *columns, n, _floats(out, n, True))

    def accumulate(self, x: Array, residual: Array | None, carry: float) -> bool:
        n = x.size
        total = _floats(residual, n, True)
        return not self.lib.hvdc_accumulate(self._cpu, _floats(x, n), total, carry, n)

    def nesterov(
        self,
        x: Array,
        gain: float,
        before: Array,
        keep: float,
        mu: float,
        add: float,
        after: Array,
        out: Array,
    ) -> None:
        n = x.size
        self.lib.hvdc_nesterov(
            self._cpu, _floats(x, n), gain, _floats(before, n), keep, mu, add, n,
            _floats(after, n, True), _floats(out, n, True),
        )  # fmt: skip

    def top_positions(self, x: Array, residual: Array | None, carry: float, k: int) -> Array:
        n = x.size
        _check_count(n, k)
        scratch, positions = np.empty(lib.hvdc_top_scratch(n, k), np.uint64), np.empty(k, np.int64)
        self.lib.hvdc_top_positions(
            self._cpu, _floats(x, n), _floats(residual, n, True), carry, n, k,
            _words(scratch, scratch.size), _positions(positions, k),
        )  # fmt: skip
        return positions

    def random_positions(self, key: int, shift: int, size: int, k: int) -> Array:
        _check_count(size, k)
        positions = np.empty(k, np.int64)
        self.lib.hvdc_random_positions(key, shift % size, size, k, _positions(positions, k))
        return positions

    def pack_positions(self, positions: Array, size: int, payload: Array) -> None:
        k = positions.size
        if positions.view(np.uint64).max() >= size:
            raise ValueError(f"a position lies outside 0 to {size - 1}")
        length, low = position_layout(size, k)
        out = _bytes(payload, length, True)
        self.lib.hvdc_pack_positions(_positions(positions, k), k, low, out, length)

    def unpack_positions(self, payload: Array, size: int, k: int) -> Array:
        length, low = position_layout(size, k)
        positions = np.empty(k, np.int64)
        out = _positions(positions, k)
        _finite(self.lib.hvdc_unpack_positions(_bytes(payload, length), length, low, size, k, out))
        return positions

    def orthonormalize(self, rows: Array) -> None:
        self.lib.hvdc_orthonormalize(_floats(rows, rows.size, True), *rows.shape)

    def expand(self, left: Array, right: Array, residual: Array | None, out: Array) -> bool:
        (rank, height), width = left.shape, right.shape[1]
        n = height * width
        return not self.lib.hvdc_expand(
            self._cpu, _floats(left, rank * height), _floats(right, rank * width), rank, height,
            width, _floats(residual, n, True), _floats(out, n, True),
        )  # fmt: skip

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
