"""Keys for variables that are unique, and equal across ranks and restarts.

Keras numbers the layers that it names from counters of the process, so one model's first layer is
`dense` here and `dense_7` there. Such numbers are counted anew, in the order of first use.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ..exchange import Runtime
from ..state import TensorSpec, check_dtype


def underlying(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras 3 variable, or anything else as it is."""
    return variable.value if hasattr(variable, "path") else variable


class Keys:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._renamed: dict[str, dict[str, str]] = {}
        self._layer_names: set[str] = set()

    def describe(self, source: Any, position: int) -> TensorSpec:
        variable = underlying(source)
        if known := self._runtime.names.find(variable):
            return known
        if not variable.shape.is_fully_defined():
            raise ValueError(f"source {position} has shape {variable.shape}; it needs a fixed one")
        shape, dtype = tuple(variable.shape.as_list()), variable.dtype.name
        if not isinstance(variable, tf.Variable):  # A watched tensor is another object each step.
            key = f"source.{position}.{list(shape)}"
            return TensorSpec(key, shape, check_dtype("a source", dtype))
        name = getattr(source, "path", None) or variable.name.rsplit(":", 1)[0]
        if "GPU" in variable.device.upper():
            self._runtime.ledger.note_host_memory()
        self._layer_names = self._layer_names if self._is_known(name) else set(_layer_names())
        # Whether a Sequential is in its weights' names depends on when it was built.
        parts = [part for part in name.split("/") if _stem(part) != "sequential"]
        stable = "/".join(map(self._renumber, parts)) or name
        return self._runtime.names.add(variable, stable, shape, dtype, alias=name)

    def _is_known(self, name: str) -> bool:
        return all(_plain(part) in self._layer_names for part in name.split("/")[:-1])

    def _renumber(self, part: str) -> str:
        if _plain(part) not in self._layer_names:
            return part
        stem = _stem(part)
        seen = self._renamed.setdefault(stem, {})
        return seen.setdefault(part, f"{stem}_{len(seen)}" if seen else stem)


def _stem(part: str) -> str:
    return re.sub(r"_\d+$", "", part)


def _plain(part: str) -> str:
    return _stem(part).replace("_", "").lower()


def _layer_names() -> Iterator[str]:
    """The names of all layer classes, from which Keras makes its default names."""
    kinds = [
        sys.modules[name].layers.Layer for name in ("keras", "tf_keras") if name in sys.modules
    ]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        yield _plain(kind.__name__)
