"""The back end in Triton: one launch for each kernel call. Importing this imports Triton."""

from .kernels import INTERPRETED, TritonKernels
