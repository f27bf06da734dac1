"""Codecs turn floats into bytes and back. They know nothing of ranks or frameworks."""

from .auto import AutoCodec, formats_of
from .base import Codec, bucket_of, configured, option_names, options_of, table_pieces
from .bucket import Bucket, Context, Piece
from .cast import EXACT, BF16Codec, CastCodec, ExactCodec, FP16Codec
from .dithering import DitheringCodec
from .onebit import OneBitCodec
from .powersgd import PowerSGDCodec
from .quantize import QuantizeCodec
from .randomk import RandomKCodec
from .rows import Rows, codec_for_rows
from .sketch import SketchCodec
from .topk import TopKCodec

#: What `from_config` finds by name without `register`.
BUILT_IN = (
    *(ExactCodec, FP16Codec, BF16Codec, OneBitCodec, SketchCodec, QuantizeCodec, DitheringCodec),
    *(TopKCodec, RandomKCodec, PowerSGDCodec, AutoCodec),
)
