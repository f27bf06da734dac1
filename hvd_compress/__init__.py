"""Gradient compression for Horovod and PyTorch DDP.

hvd.DistributedOptimizer(optimizer, compression=OneBit(ef=True))
"""

from . import seams
from ._version import __version__
from .checkpoint import load, save
from .codecs import Bucket, Codec, Context
from .compressors import (
    BF16,
    FP16,
    Auto,
    Compressor,
    Dithering,
    OneBit,
    PowerSGD,
    Quantize,
    RandomK,
    Sketch,
    TopK,
    from_config,
)
from .config.registry import register

__all__ = [
    "BF16",
    "FP16",
    "Auto",
    "Bucket",
    "Codec",
    "Compressor",
    "Context",
    "Dithering",
    "OneBit",
    "PowerSGD",
    "Quantize",
    "RandomK",
    "Sketch",
    "TopK",
    "__version__",
    "from_config",
    "load",
    "register",
    "save",
]

seams.install(seams.EARLY)
