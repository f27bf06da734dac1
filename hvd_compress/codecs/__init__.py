"""Codecs turn floats into bytes and back. They know nothing of ranks or frameworks."""

from .auto import AutoCodec
from .base import Codec
from .bucket import Bucket, Context, Piece
from .cast import EXACT, BF16Codec, ExactCodec, FP16Codec
from .dithering import DitheringCodec
from .onebit import OneBitCodec
from .powersgd import PowerSGDCodec
from .quantize import QuantizeCodec
from .randomk import RandomKCodec
from .sketch import SketchCodec
from .topk import TopKCodec

__all__ = [
    "EXACT",
    "AutoCodec",
    "BF16Codec",
    "Bucket",
    "Codec",
    "Context",
    "DitheringCodec",
    "ExactCodec",
    "FP16Codec",
    "OneBitCodec",
    "Piece",
    "PowerSGDCodec",
    "QuantizeCodec",
    "RandomKCodec",
    "SketchCodec",
    "TopKCodec",
]
