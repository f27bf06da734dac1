"""Makes Triton's interpreter fit for the tests: faster, and safe for ranks that are threads."""

import dataclasses
import threading

from triton.runtime import interpreter

_lock, _patched = threading.Lock(), set()
_run, _patch_lang = interpreter.GridExecutor.__call__, interpreter._patch_lang


def _run_alone(self, *arguments, **options):
    with _lock:
        _patched.clear()
        return _run(self, *arguments, **options)


def _patch_once(function):
    """The interpreter would patch the language again for every call of a Triton function."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        return _patch_lang(function)


interpreter.GridExecutor.__call__, interpreter._patch_lang = _run_alone, _patch_once
# This would compute each integer sum again, for a check that only Triton's debug mode makes.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
