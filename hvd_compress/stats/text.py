"""Figures and tables as text."""

from __future__ import annotations

import math
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count:.0f} B"


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Rows of text in columns, the first `left` flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{_figure(1000 * seconds)} ms"


def format_speed(gbit: float) -> str:
    return f"{_figure(gbit)} Gbit/s" if gbit >= 1 else f"{_figure(1000 * gbit)} Mbit/s"


def _figure(value: float) -> str:
    """With at least two digits, so that only zero reads as zero."""
    return f"{value:.{max(1 - math.floor(math.log10(value)), 0)}f}" if value > 0 else "0"
