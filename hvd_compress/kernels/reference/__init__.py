"""The kernels in array operations: the reference on NumPy, and a back end on PyTorch."""

from .kernels import Kernels
