"""Keys for variables that are unique, and equal across ranks and restarts.

Keras numbers the layers that it names from counters of the process, so one model's first layer is
`dense` here and `dense_7` there. Such numbers are counted anew, in the order of first use.

That order depends on what was frozen when. So it gives a variable only its key in this process.
The key of its state is rank 0's, which is the one that its values were saved under, if they were.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..exchange import Runtime
from ..state import Names, TensorSpec, TensorState, check_dtype, marks
from ..transport.agreement import require_equal
from ..transport.group import Group
from ..transport.horovod_tensorflow import share


def underlying(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras 3 variable, or anything else as it is."""
    return variable.value if hasattr(variable, "path") else variable


def mark_of(variable: tf.Variable) -> str:
    values = share(tf.convert_to_tensor(variable)).astype(np.float32, copy=False).ravel()
    total = values.view(np.int32).sum(dtype=np.int32)
    return marks.digest(values[marks.positions(values.size)], int(total))


class Keys:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, runtime.mark_of = runtime, mark_of
        #: The keys in this process.
        self.own = Names()
        self._renamed: dict[str, dict[str, str]] = {}
        self._layer_names: set[str] = set()

    def describe(self, source: Any, position: int) -> TensorSpec:
        variable = underlying(source)
        if known := self.own.find(variable):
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
        return self.own.add(variable, stable, shape, dtype, alias=name)

    def settled(self, spec: TensorSpec, variable: tf.Variable) -> TensorSpec:
        """What `describe` gave, with the key of the variable's state."""
        return self._runtime.names.find(variable) or spec

    def settle(self, specs: Sequence[TensorSpec], variables: Sequence[Any], group: Group) -> None:
        """On all ranks: key the new variables' state, or raise if the ranks' variables differ."""
        runtime, settled = self._runtime, list(map(self.settled, specs, variables))
        new = [
            index
            for index, variable in enumerate(variables)
            if isinstance(variable, tf.Variable) and not runtime.names.find(variable)
        ]
        keys, found = [spec.key for spec in settled], {}
        if group.rank == 0:
            found = self._find_state(specs, variables, new)
            for index, key in {**found, **self._free_keys(specs, new, found)}.items():
                keys[index] = key
        own = [[self._family(spec.key) for spec in specs], keys, list(found.values())]
        families, keys, recognised = group.gather_json("hvd_compress.keys", own)[0]
        taken = runtime.names.given()
        for index in new if families == own[0] else ():
            if keys[index] not in taken:
                settled[index] = dataclasses.replace(specs[index], key=keys[index])
        facts = {f"weight {i}": f"{s.key} {s.dtype} {s.shape}" for i, s in enumerate(settled)}
        require_equal(group, facts)
        for index in new:
            runtime.names.claim(variables[index], settled[index])
        # The other ranks may get rank 0's weights only after the first step.
        for key in runtime.store.tensors.keys() & recognised:
            runtime.store.tensors[key].recognised = True

    def _waiting(self) -> dict[str, TensorState]:
        """The loaded states that no variable has taken."""
        taken, states = self._runtime.names.given(), self._runtime.store.tensors
        return {key: state for key, state in states.items() if state.mark and key not in taken}

    def _find_state(
        self, specs: Sequence[TensorSpec], variables: Sequence[Any], new: list[int]
    ) -> dict[int, str]:
        """By index, the keys of state that was saved with these very values."""
        waiting = {key: (state.shape, state.mark) for key, state in self._waiting().items()}
        present = {i: (specs[i].shape, mark_of(variables[i])) for i in new if waiting}
        # Weights may have equal values, so those that have their own key come first.
        found = {i: specs[i].key for i in present if waiting.get(specs[i].key) == present[i]}
        for key in [key for key in waiting if key not in found.values()]:
            equal = [i for i in present if i not in found and present[i] == waiting[key]]
            found.update(dict.fromkeys(equal[:1], key))
        return found

    def _free_keys(
        self, specs: Sequence[TensorSpec], new: list[int], found: dict[int, str]
    ) -> dict[int, str]:
        """For the other new variables, their own keys, unless those are clearly another's."""
        taken, waiting, keys = {*self._runtime.names.given(), *found.values()}, self._waiting(), {}
        taken.update(key for key, state in waiting.items() if state.recognised)
        same_model = bool(taken)
        for index in [index for index in new if index not in found]:
            shape = specs[index].shape
            for key in self._from(specs[index].key):
                unfit = same_model and key in waiting and waiting[key].shape != shape
                if not (key in taken or unfit):
                    keys[index] = key
                    taken.add(key)
                    break
        return keys

    def _from(self, key: str) -> Iterator[str]:
        """This key, and those that its variable would have got if others had been used before."""
        yield key
        parts = (name := key.split("#")[0]).split("/")
        numbered = [place for place, part in enumerate(parts[:-1]) if _stem(part) in self._renamed]
        for number in itertools.count(1):
            for place in numbered[-1:]:
                parts[place] = f"{_stem(parts[place])}_{number}"
            yield "/".join(parts) if numbered else f"{name}#{number + 1}"

    def _family(self, key: str) -> str:
        """What is left of a key without the numbers that depend on the order of first use."""
        parts = key.split("#")[0].split("/")
        return "/".join(_stem(part) if _stem(part) in self._renamed else part for part in parts)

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
