"""The key of each weight that a compressor has met."""

from __future__ import annotations

import collections
import weakref
from typing import Any

from ..feedback import TensorSpec, check_dtype


class Weights:
    """A weight keeps its key. Later weights of the same name get `name#2` and so on."""

    def __init__(self) -> None:
        self._specs: dict[int, tuple[weakref.ref[Any], TensorSpec]] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def find(self, weight: Any) -> TensorSpec | None:
        known = self._specs.get(id(weight))
        return known[1] if known and known[0]() is weight else None

    def add(
        self, weight: Any, name: str, shape: tuple[int, ...], dtype: str, alias: str
    ) -> TensorSpec:
        check_dtype(alias, dtype)
        self._names[name] += 1
        key = name if self._names[name] == 1 else f"{name}#{self._names[name]}"
        spec = TensorSpec(key, shape, dtype, alias)
        self._specs[id(weight)] = weakref.ref(weight), spec
        return spec
