"""The key under which each weight's state is kept."""

from __future__ import annotations

import collections
import re
import weakref
from collections.abc import Collection, Sequence

from .spec import TensorSpec, check_dtype

# What torch.compile, activation checkpointing and FSDP put into the names of parameters.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# DataParallel and its kin put this before every name, but a user's own module may be called so too.
_PARALLEL = "module."


def user_names(names: Sequence[str]) -> list[str]:
    """All names of one model, as they were before the model was wrapped."""
    plain = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    while plain and all(name.startswith(_PARALLEL) for name in plain):
        plain = [name.removeprefix(_PARALLEL) for name in plain]
    return plain


def unwrapped(key: str) -> str:
    """What a key has in common with the key of the same weight under other wrappers."""
    return user_names([key])[0]


def name_in(key: str) -> str:
    """A key's name, without wrappers and without its number."""
    return unwrapped(key).split("#")[0]


def renumbered(stored: Collection[str], model: Collection[str]) -> dict[str, str]:
    """Today's key for each stored key, which must come in the order that they were made.

    Format 1 may hold names with their wrappers. Two that differ only in those are now one name.
    """
    groups: dict[str, list[str]] = {}
    for key in stored:
        groups.setdefault(name_in(key), []).append(key)
    keys = {key: key for key in stored}
    for name, group in groups.items():
        spellings = {key.split("#")[0] for key in group}
        if len(spellings) > 1 and not any(s in model for s in spellings - {name}):
            keys.update({key: _numbered(name, count) for count, key in enumerate(group, 1)})
    return keys


def _numbered(name: str, count: int) -> str:
    return name if count == 1 else f"{name}#{count}"


class Names:
    """A weight keeps its key. Later weights of the same name get `name#2` and so on."""

    def __init__(self) -> None:
        self._specs: dict[int, tuple[weakref.ref[object], TensorSpec]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._named: dict[str, str] = {}
        self._dead: list[str] = []

    def find(self, weight: object) -> TensorSpec | None:
        known = self._specs.get(id(weight))
        return known[1] if known and known[0]() is weight else None

    def add(
        self, weight: object, name: str, shape: tuple[int, ...], dtype: str, alias: str
    ) -> TensorSpec:
        check_dtype(alias, dtype)
        self._counts[name] += 1
        spec = TensorSpec(_numbered(name, self._counts[name]), shape, dtype, alias)
        return self.claim(weight, spec)

    def claim(self, weight: object, spec: TensorSpec) -> TensorSpec:
        """Give a weight a key that the caller has chosen, and that no other has."""
        key, identity, specs, dead = spec.key, id(weight), self._specs, self._dead
        self._named[key] = re.sub(r"#\d+$", "", key)

        def bury(reference: weakref.ref[object]) -> None:
            del specs[identity]
            dead.append(key)

        specs[identity] = weakref.ref(weight, bury), spec
        return spec

    def forget(self, keys: Collection[str]) -> None:
        """Let later weights have these keys, which must be the last ones of their names."""
        for identity, (_, spec) in list(self._specs.items()):
            if spec.key in keys:
                del self._specs[identity]
        self._dead[:] = [key for key in self._dead if key not in keys]
        self._counts -= collections.Counter(self._named.pop(k) for k in keys if k in self._named)

    def weights(self) -> dict[str, object]:
        """Those that are alive, by key."""
        known = list(self._specs.values())
        return {spec.key: weight for ref, spec in known if (weight := ref()) is not None}

    def given(self) -> set[str]:
        """The keys that were given out and not forgotten."""
        return set(self._named)

    def take_dead(self) -> list[str]:
        """The keys of the weights that were freed since the last call."""
        return [self._dead.pop() for _ in range(len(self._dead))]
