"""Checks of the options that users type. Each gives the value in its plain Python type."""

from __future__ import annotations

import difflib
import math
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def nearest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = sorted(known)
    (close,) = difflib.get_close_matches(str(word).lower(), known, n=1, cutoff=0)
    return f"the nearest is {close!r} (valid: {', '.join(known)})"


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def number(name: str, value: Any, least: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is far too large: it has over 300 digits")
    if not least <= float(value) < below:
        upper = f" and below {below}" if below < math.inf else " and finite"
        raise ValueError(f"{name} must be at least {least}{upper}, not {value!r}")
    return float(value)


def integer(name: str, value: Any, least: int = 0, below: float = math.inf) -> int:
    if not number(name, value, least, below).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def choice(name: str, value: Any, allowed: Sequence[T]) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return allowed[allowed.index(value)]
