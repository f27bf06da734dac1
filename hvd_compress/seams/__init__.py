"""Installs each front end's seam once its part of Horovod is imported, in any import order.

It names the front ends' modules, and imports none of them before its framework is there.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import internals

#: The function that a seam has replaced.
Original = Callable[..., Any]

#: A script may make a layer or a callback before its compressor. These seams only mend what would
#: crash, so they go in as soon as this package is imported.
EARLY = {
    "horovod.tensorflow.sync_batch_norm": "horovod.keras_3:mend_batch_normalization",
    "horovod.keras.callbacks": "horovod.keras_3:mend_callbacks",
    "horovod.tensorflow.keras.callbacks": "horovod.keras_3:mend_callbacks",
}
#: For each part of Horovod, the function here that is given that module.
_SEAMS = {
    **EARLY,
    "horovod.common.elastic": "horovod.elastic:install",
    "horovod.torch": "torch.horovod.seam:install",
    "horovod.tensorflow": "tensorflow.seam:install",
    "horovod._keras": "keras.seam:install",
}
_wanted: set[str] = set()
_installed: set[str] = set()


def install(names: Collection[str] = _SEAMS) -> None:
    """Put in the seams of what is imported now, and watch for the rest."""
    _wanted.update(names)
    for name in names:
        if name in sys.modules:
            _install(name)
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def wrap(
    owner: type | ModuleType, name: str, parameters: str
) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts `replacement(original, ...)` in the place of `owner.name`.

    The original must take all of the space-separated `parameters`.
    """
    original = _known(owner, name, parameters)

    def decorate(replacement: Callable[..., Any]) -> None:
        def seam(*args: object, **kwargs: object) -> Any:
            return replacement(original, *args, **kwargs)

        seam.__name__, seam.__doc__ = name, original.__doc__
        seam.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        setattr(owner, name, seam)

    return decorate


def arguments(function: Callable[..., Any], *args: object, **kwargs: object) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _known(owner: type | ModuleType, name: str, parameters: str) -> Original:
    function = getattr(owner, name, None)
    if not callable(function) or not set(parameters.split()) <= set(
        inspect.signature(function).parameters
    ):
        fault = f"{owner.__name__}.{name} is missing or has changed"
        raise internals.changed(internals.package_of(owner), fault)
    return function


def _install(name: str) -> None:
    if name in _installed:
        return
    if sys.modules["horovod"].__version__.split("+")[0] != internals.HOROVOD:
        if name in EARLY:  # The first compressor refuses it, and `doctor` must still run.
            return
        raise internals.changed("horovod", "it serves only one release")
    _installed.add(name)  # Importing a front end's package gets here again.
    try:
        pkgutil.resolve_name(f"hvd_compress.{_SEAMS[name]}")(sys.modules[name])
    except BaseException:
        _installed.remove(name)
        raise


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the usual finders load a part of Horovod, then installs its seam."""

    _finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _wanted or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                _install(name)

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec
