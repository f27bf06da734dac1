"""A gradient as a front end announces it."""

from __future__ import annotations

import dataclasses
import math

_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    key: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    #: The framework's own name, if it is not the key. `exclude` matches either.
    alias: str = dataclasses.field(default="", compare=False)
    #: The size of the weight that this is a shard of, if it is one. `min_bytes` goes by that.
    whole_size: int = 0
    #: Whether another exchange averages a copy of it. They must stay equal, so it is not coded.
    copied: bool = False
    #: Tensors with a larger number are ready later, wherever they are listed.
    due: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _WIDTHS[self.dtype]


def check_dtype(name: str, dtype: str) -> str:
    if dtype not in _WIDTHS:
        raise TypeError(
            f"{name} is {dtype}, and only {', '.join(_WIDTHS)} can be compressed. "
            "Leave it out, and exchange it without `compression`."
        )
    return dtype
