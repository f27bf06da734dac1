"""The names that both frameworks' `Compression` classes add to Horovod's."""

from __future__ import annotations

from . import compressors


class Suite:
    bf16 = compressors.BF16
    onebit = compressors.OneBit
    quantize = compressors.Quantize
    dithering = compressors.Dithering
    topk = compressors.TopK
    randomk = compressors.RandomK
    powersgd = compressors.PowerSGD
    auto = compressors.Auto
