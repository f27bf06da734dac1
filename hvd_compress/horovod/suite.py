"""The names that both frameworks' `Compression` classes add to Horovod's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import compressors
from ..compressors import Compressor


class _StandIn(type):
    def __set_name__(cls, owner: type, name: str) -> None:
        """Pickle finds a class again by its module and its name there."""
        cls.__module__, cls.__name__ = owner.__module__, name
        cls.__qualname__ = f"{owner.__qualname__}.{name}"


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
    bases, members = ((stock,), members) if stock else ((), members | refusal)
    return _StandIn("Compression", bases, members)


class Suite:
    bf16 = stand_in(compressors.BF16)
    onebit = compressors.OneBit
    sketch = compressors.Sketch
    quantize = compressors.Quantize
    dithering = compressors.Dithering
    topk = compressors.TopK
    randomk = compressors.RandomK
    powersgd = compressors.PowerSGD
    auto = compressors.Auto
