"""The C library in a child process: built with the sanitizers, or for Arm under qemu."""

import functools
import platform
import struct
import subprocess
from pathlib import Path

import numpy as np

from hvd_compress.kernels import Native
from hvd_compress.kernels.native import _ISA_NAMES, ffi, lib
from tests.support import ROOT, require_program

FUNCTIONS = [name for name in dir(lib) if name.startswith("hvdc_")]
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]


def _calls():
    cases = []
    for number, name in enumerate(FUNCTIONS):
        kind = ffi.typeof(getattr(lib, name))
        fields = ["pointer" if t.kind == "pointer" else "integer" for t in kind.args]
        call = f"{name}({', '.join(f'a[{i}].{field}' for i, field in enumerate(fields))})"
        body = f"{call}; return 0;" if kind.result.kind == "void" else f"return {call};"
        cases.append(f"case {number}: {body}")
    head = "static uint64_t call(uint64_t function, const argument *a) { switch (function) {"
    return "\n".join([head, *cases, "} abort(); }\n"])


def _address(buffer):
    return int(ffi.cast("uintptr_t", ffi.from_buffer(buffer)))


def _bytes_of(array):
    return array.reshape(-1).view(np.uint8)


class _RemoteKernels(Native):
    """Tells its library of the memory that a call reaches through tables."""

    def _table(self, table, *others):
        made, tensors = super()._table(table, *others), table.tensors
        self.lib.holders += [
            ffi.buffer(made),
            _bytes_of(tensors.rows),
            _bytes_of(table.second_addresses),
        ]
        arrays = [table.pieces, table.checksums, tensors.squares, *table.second_residuals]
        arrays += [array for column in tensors.arrays.values() for array in column]
        self.lib.reached += [_bytes_of(array) for array in arrays if array is not None]
        return made

    def _payloads(self, rows, needed):
        made = super()._payloads(rows, needed)
        self.lib.holders.append(ffi.buffer(made))
        self.lib.reached.append(_bytes_of(rows))
        return made


class RemoteLibrary:
    def __init__(self, build, folder):
        self.holders, self.reached = [], []
        compiler, flags, self._runner = "gcc", ["-O1", "-fopenmp"], []
        if build == "sanitized":
            flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        elif platform.machine() != "aarch64":
            compiler = require_program("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")
            flags, self._runner = ["-O2", "-static"], [require_program("qemu-aarch64", "qemu-user")]
        (folder / "calls.h").write_text(_calls())
        sources = [*(ROOT / "c_src").glob("*.c"), Path(__file__).with_suffix(".c")]
        includes = ["-I", ROOT / "c_src", "-I", folder]
        program = folder / "remote"
        subprocess.run(
            [compiler, *FLAGS, *flags, *includes, *sources, "-lm", "-o", program],
            check=True,
            timeout=600,
        )
        self._child = subprocess.Popen(
            [*self._runner, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def close(self):
        self._child.communicate(timeout=60)
        assert self._child.returncode == 0

    def kernels(self, isa, threads):
        names = [name for code, name in enumerate(_ISA_NAMES) if self.hvdc_isa_supported(code)]
        members = {"lib": self, "available": staticmethod(lambda: names)}
        return type("Remote", (_RemoteKernels,), members)(threads, isa)

    def __getattr__(self, name):
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return vars(self).setdefault(name, functools.partial(self._call, name))

    def _call(self, name, *arguments):
        kinds = ffi.typeof(getattr(lib, name)).args
        pointers = [
            v for v, kind in zip(arguments, kinds) if kind.kind == "pointer" and v != ffi.NULL
        ]
        given = [*self.holders, *self.reached, *map(ffi.buffer, pointers)]
        buffers = {_address(b): memoryview(b) for b in sorted(given, key=len) if len(b)}
        numbers, holders = {a: n for n, a in enumerate(buffers)}, set(map(_address, self.holders))
        message = [_words(FUNCTIONS.index(name), len(buffers))]
        for address, data in buffers.items():
            message += [_words(len(data), address % 64), data]
        links = [
            _words(numbers[holder], place, numbers[word])
            for holder in holders & buffers.keys()
            for place, word in enumerate(buffers[holder].cast("Q"))
            if word in numbers
        ]
        message += [_words(len(links)), *links, _words(len(arguments))]
        for value, kind in zip(arguments, kinds):
            number = int(ffi.cast("uintptr_t", value))
            is_buffer = kind.kind == "pointer" and number in numbers
            message.append(_words(is_buffer, numbers[number] if is_buffer else number))
        self._child.stdin.write(b"".join(message))
        self._child.stdin.flush()
        result = self._child.stdout.read(8)
        assert result, f"{name} crashed; the sanitizer's report is in the captured stderr"
        for address, data in buffers.items():
            after = self._child.stdout.read(len(data))
            if address not in holders and not data.readonly:
                data[:] = after
        if name != "hvdc_scratch_words":  # That is followed by a call on the same table.
            self.holders, self.reached = [], []
        return struct.unpack("Q", result)[0]


def _words(*numbers):
    return struct.pack(f"{len(numbers)}Q", *numbers)
