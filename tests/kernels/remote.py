"""The C library in a child process: built with the sanitizers, or for Arm under qemu."""

import functools
import platform
import struct
import subprocess
from pathlib import Path

from hvd_compress.kernels import Native
from hvd_compress.kernels.native import _ISA_NAMES, ffi, lib
from tests.support import ROOT, require_program

FUNCTIONS = [name for name in dir(lib) if name.startswith("hvdc_")]
NUMBER, BUFFER, ALIAS = range(3)
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]


def _calls():
    cases = []
    for number, name in enumerate(FUNCTIONS):
        kind = ffi.typeof(getattr(lib, name))
        fields = [
            "pointer" if t.kind == "pointer" else "real" if t.cname == "float" else "integer"
            for t in kind.args
        ]
        call = f"{name}({', '.join(f'a[{i}].{field}' for i, field in enumerate(fields))})"
        body = f"{call}; return 0;" if kind.result.kind == "void" else f"return {call};"
        cases.append(f"case {number}: {body}")
    head = "static uint64_t call(uint64_t function, const argument *a) { switch (function) {"
    return "\n".join([head, *cases, "} abort(); }\n"])


class RemoteLibrary:
    def __init__(self, build, folder):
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
        return type("Remote", (Native,), members)(threads, isa)

    def __getattr__(self, name):
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name, *arguments):
        message, buffers = [struct.pack("QQ", FUNCTIONS.index(name), len(arguments))], {}
        for index, (value, kind) in enumerate(zip(arguments, ffi.typeof(getattr(lib, name)).args)):
            if kind.kind != "pointer":
                layout = "QdQ" if kind.cname == "float" else "QQQ"
                message.append(struct.pack(layout, NUMBER, value, 0))
            elif not (address := int(ffi.cast("uintptr_t", value))):
                message.append(struct.pack("QQQ", NUMBER, 0, 0))
            elif address in buffers:
                message.append(struct.pack("QQQ", ALIAS, buffers[address][0], 0))
            else:
                data = ffi.buffer(value)
                buffers[address] = index, data
                message += [struct.pack("QQQ", BUFFER, len(data), address % 64), data[:]]
        self._child.stdin.write(b"".join(message))
        self._child.stdin.flush()
        result = self._child.stdout.read(8)
        assert result, f"{name} crashed; the sanitizer's report is in the captured stderr"
        for _, data in buffers.values():
            data[:] = self._child.stdout.read(len(data))
        return struct.unpack("Q", result)[0]
