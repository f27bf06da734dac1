"""Codecs turn floats into bytes and back. They know nothing of ranks or frameworks."""

from .base import WIRE_VERSION, Codec, Context
from .cast import BF16Codec, ExactCodec, FP16Codec
from .dithering import DitheringCodec
from .onebit import OneBitCodec
from .powersgd import PowerSGDCodec
from .quantize import QuantizeCodec
from .randomk import RandomKCodec
from .topk import TopKCodec

__all__ = [
    "WIRE_VERSION",
    "BF16Codec",
    "Codec",
    "Context",
    "DitheringCodec",
    "ExactCodec",
    "FP16Codec",
    "OneBitCodec",
    "PowerSGDCodec",
    "QuantizeCodec",
    "RandomKCodec",
    "TopKCodec",
]
