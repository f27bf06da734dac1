"""The lines that `doctor` prints."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    level: str  # ok, note or FAIL
    text: str
    fix: str = ""
