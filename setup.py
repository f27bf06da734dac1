"""Builds the C library. Everything else is in pyproject.toml."""

from setuptools import setup

setup(
    cffi_modules=["c_src/build_ffi.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
