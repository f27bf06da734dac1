"""The names that both frameworks' `Compression` classes add to Horovod's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from . import compressors
from .compressors import Compressor


def stand_in(make: Callable[..., Compressor], stock: type | None = None) -> Any:
    """A class to pass as it is, like Horovod's own, or to call with options.

    Optimizers and tapes put a compressor from `make` in its place. `hvd.allreduce` and the like
    use it as `stock`.
    """
    members = {
        "__new__": lambda cls, **options: make(**options),
        "_for_group": staticmethod(functools.cache(lambda group: make())),
    }
    refusal = {"compress": Compressor.compress, "decompress": Compressor.decompress}
    return type("Compression", (stock,) if stock else (), members if stock else members | refusal)


class Suite:
    bf16 = stand_in(compressors.BF16)
    onebit = compressors.OneBit
    quantize = compressors.Quantize
    dithering = compressors.Dithering
    topk = compressors.TopK
    randomk = compressors.RandomK
    powersgd = compressors.PowerSGD
    auto = compressors.Auto
