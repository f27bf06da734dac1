"""Launches the kernels. They go by addresses, so each place, length and alignment is checked."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton

from .. import (
    FLOATS,
    WIDTHS,
    Array,
    CastFormat,
    CorruptPayload,
    Finite,
    Format,
    LowRankFormat,
    SparseFormat,
    Squares,
    Table,
    Tensors,
)
from ..formats import CHUNK
from ..torch import TorchKernels
from . import programs
from .mirror import Mirror, chunks_of
from .results import Total, Verdict
from .sparse import SparseKernels
from .values import THREADS

#: Whether TRITON_INTERPRET was set when Triton was imported.
INTERPRETED = not isinstance(programs.encode, triton.JITFunction)


def options(warp_size: int) -> dict[str, Any]:
    """For Triton's compiler. A fused multiply-add would round differently from the C library."""
    return {"num_warps": THREADS.value // warp_size, "enable_fp_fusion": False}


def format_arguments(form: Format) -> tuple[Any, ...]:
    """The last arguments of a kernel that codes. All casts share one compiled kernel."""
    if isinstance(form, LowRankFormat):
        raise ValueError(f"{form} cannot be encoded")
    return _code(form.dtype), FLOATS if isinstance(form, CastFormat) else form


def _code(dtype: str) -> int:
    return list(WIDTHS).index(dtype)


class TritonKernels(TorchKernels):
    """Everything runs on the device's current stream."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        if self.device.type != ("cpu" if INTERPRETED else "cuda"):
            raise ValueError(
                f"Triton cannot code on {self.device.type} here: it takes CUDA and ROCm tensors, "
                "or CPU tensors if TRITON_INTERPRET=1 is set before it is imported"
            )
        self._mirror, self._sparse = Mirror(self), SparseKernels(self)
        self._options = {}
        if not INTERPRETED:
            with torch.cuda.device(self.device):
                self._options = options(triton.runtime.driver.active.get_current_target().warp_size)

    def encode(self, form: Format, table: Table, payload: Array) -> None:
        if isinstance(form, SparseFormat):
            table.check(form, "gradient")
            self._sparse.encode(form, table, payload)
        else:
            self._encode(form, table, payload, None)

    def measures(self, form: Format) -> bool:
        return not isinstance(form, (SparseFormat, LowRankFormat))

    def encode_and_measure(self, form: Format, table: Table, payload: Array) -> list[Squares]:
        chunks = chunks_of(table.pieces).tolist()
        pairs: torch.Tensor = self.empty(2 * sum(chunks))
        self._encode(form, table, payload, pairs)
        errors, sizes = (pairs[column::2].split(chunks) for column in (0, 1))
        return list(zip(map(Total, errors), map(Total, sizes)))

    def recode(self, form: Format, table: Table, payloads: Array, reply: Array) -> None:
        if isinstance(form, SparseFormat):
            self.decode(form, means := table.scratch(self), payloads)
            self.encode(form, table.second_stage(means), reply)
        elif len(table):
            table.check(form)
            self._over(
                table,
                programs.recode,
                self._mirror.second_residuals(table),
                *self._payloads(form, table, payloads),
                self._payloads(form, table, reply[None])[0],
                table.counter,
                float(table.tensors.feedback_rate),
                *format_arguments(form),
            )

    def decode(self, form: Format, table: Table, payloads: Array) -> Finite:
        table.check(form)
        if isinstance(form, SparseFormat):
            table.check(None, "mean")
            return self._sparse.decode(form, table, payloads)
        return self.decode_sum(form, table, table.tensors, payloads, len(payloads))

    def decode_sum(
        self, form: Format, table: Table, tensors: Tensors, payloads: Array, divisor: int
    ) -> Finite:
        """Write the payloads' sum over `divisor` to those of these tensors that have a mean."""
        flags, received = self._new_flags(table), self._payloads(form, table, payloads)
        numbers = map(float, (tensors.mu, tensors.loss_scale, tensors.factor))
        veto = self._address(tensors.veto, torch.bool, 1)
        writing = flags.data_ptr(), veto, *numbers
        if isinstance(form, LowRankFormat):
            self._over(table, programs.expand, received[0], form.rank, *writing, tensors=tensors)
        else:
            arguments = *received, divisor, table.counter, *writing, *format_arguments(form)
            self._over(table, programs.decode, *arguments, tensors=tensors)
        return Verdict([flags])

    def accumulate(self, table: Table) -> Finite:
        table.check(None, "gradient")
        flags, mu = self._new_flags(table), float(table.tensors.mu)
        self._over(table, programs.accumulate, *self._measures(table), flags.data_ptr(), mu)
        return Verdict([flags])

    def checksum(self, table: Table) -> None:
        table.check(None, "gradient")
        self._over(table, programs.checksum, *self._measures(table))

    def advance_decay(self, table: Table, undo: bool = False) -> None:
        mu = float(np.float32(table.tensors.mu))
        self._over(table, programs.advance_decay, *((1 / mu, -mu) if undo else (mu, 1.0)))

    def find_woken(self, table: Table) -> Finite:
        table.check(None, "gradient", "silent", "woken")
        flags = self._new_flags(table)
        self._over(table, programs.find_woken, flags.data_ptr())
        return ~flags.view(torch.bool).all()

    def zero_silent(self, table: Table) -> None:
        table.check(None, "mean", "silent")
        gain = float(1 / np.float32(table.tensors.factor))
        self._over(table, programs.zero_silent, self._mirror.second_residuals(table), gain)

    def sample_squares(self, table: Table, payload: Array) -> None:
        table.check_lines()
        out = self._payloads(FLOATS, table, payload[None])[0]
        self._over(table, programs.sample_squares, out, table.counter)

    def narrow(self, dtype: str, x: Array, payload: Array) -> None:
        x, size, width = self.xp.ravel(x), len(x), WIDTHS[dtype]
        source = self._address(x, torch.float32, size)
        target = self._address(payload, torch.uint8, size * width, width)
        self._launch(programs.narrow, -(-size // CHUNK), source, size, target, _code(dtype))

    def mean(self, dtype: str, rows: Array, start: int, out: Array) -> Finite:
        size, width = len(out), WIDTHS[dtype]
        flags: torch.Tensor = self.empty(-(-size // CHUNK), "uint8")
        received = self._rows(rows[:, start:], size * width, width)
        target = self._address(out, torch.float32, size)
        arguments = *received, _code(dtype), target, size, flags.data_ptr()
        self._launch(programs.mean, len(flags), *arguments)
        return Verdict([flags])

    def orthonormalize(self, rows: Array) -> None:
        address = self._address(rows, torch.float32, 0)
        self._launch(programs.orthonormalize, 1, address, *rows.shape)

    def fetch(self, finite: Finite, *arrays: Array) -> tuple[bool, list[np.ndarray]]:
        fetched = super().fetch(finite, *arrays)
        self._mirror.retired.clear()
        return fetched

    def _flags(self, finite: Finite) -> tuple[bool, list[torch.Tensor]]:
        if isinstance(finite, Verdict):
            return finite.known, finite.flags
        return super()._flags(finite)

    def _encode(self, form: Format, table: Table, payload: Array, errors: Array | None) -> None:
        table.check(form, "gradient")
        self._over(
            table,
            programs.encode,
            self._payloads(form, table, payload[None])[0],
            *self._measures(table),
            self._address(errors, torch.float32, 0),
            table.counter,
            float(table.tensors.mu),
            float(table.tensors.feedback_rate),
            *format_arguments(form),
        )

    def _over(
        self, table: Table, kernel: Any, *arguments: Any, tensors: Tensors | None = None
    ) -> None:
        """Launch a program for each chunk of the table."""
        if len(table):
            chunks, pieces = self._mirror.pieces(table)
            rows = self._mirror.tensors(tensors or table.tensors, table.pieces["tensor"])
            self._launch(kernel, chunks, pieces, rows, *arguments)

    def _launch(self, kernel: Any, count: int, *arguments: Any) -> None:
        # Triton launches on the current device, which need not be the model's. Its interpreter
        # computes in NumPy, which would warn of lanes whose results are dropped.
        with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(self.device.index):
            kernel[(count,)](*arguments, **self._options)

    def _new_flags(self, table: Table) -> torch.Tensor:
        return self.empty(self._mirror.pieces(table)[0] if len(table) else 0, "uint8")

    def _measures(self, table: Table) -> tuple[int, int]:
        checksums = self._address(table.checksums, torch.int64, len(table))
        return checksums, self._address(table.tensors.squares, torch.float64, 1)

    def _payloads(self, form: Format, table: Table, rows: Array) -> tuple[int, int, int]:
        alignment = WIDTHS[form.dtype] if isinstance(form, CastFormat) else 4
        if table.alignment % alignment:
            raise ValueError(f"each piece's payload must start on a multiple of {alignment} bytes")
        return self._rows(rows, table.payload_bytes, alignment)

    def _rows(self, rows: torch.Tensor, needed: int, alignment: int) -> tuple[int, int, int]:
        """The first row's address, the stride and the number of rows."""
        count, length = rows.shape
        if not count or length < needed:
            raise CorruptPayload(f"truncated payload: {length} bytes where {needed} are needed")
        if count > 1 and rows.stride(0) % alignment:
            raise ValueError(f"payloads must lie a multiple of {alignment} bytes apart")
        return self._address(rows[0], torch.uint8, needed, alignment), rows.stride(0), count

    def _address(
        self, array: torch.Tensor | None, dtype: torch.dtype, size: int, alignment: int = 1
    ) -> int:
        if array is None:
            return 0
        address: int = array.data_ptr()
        fits = array.device == self.device and array.dtype == dtype and array.numel() >= size
        if not (fits and array.is_contiguous()) or address % alignment:
            raise ValueError(
                f"expected {size} contiguous values of {dtype} on {self.device}, starting on a "
                f"multiple of {alignment} bytes; got {array.numel()} of {array.dtype} on "
                f"{array.device}"
            )
        return address
