"""The rows of a benchmark as a table, as JSON and as a plot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...stats import format_bytes, format_speed, format_table
from .methods import ALONE, DENSE, FSDP, FSDP_ALONE, PEERS

Rows = Sequence[Mapping[str, Any]]

_LEGEND = (
    f"'x {ALONE}' is the step over one with no exchange, and 'speed-up' is against {DENSE},\n"
    "or where that was not timed, against ddp. "
    f"FSDP2's are against {FSDP_ALONE} and {FSDP}.\n"
    "Bytes are for one rank and step, as the operating system and as stats() counted them.\n"
    "On several hosts they are what leaves one host.\n"
    "On a link faster than 'break-even', coding takes longer than the bytes it saves."
)


def title(row: Mapping[str, Any]) -> str:
    ranks = f"hosts {row['hosts']}" if "hosts" in row else f"{row['ranks']} ranks"
    rtt = f", round trip {row['rtt_seconds'] * 1e3:g} ms" if "rtt_seconds" in row else ""
    return f"{row['framework']} {row['model']}, {ranks}, {row['link']}{rtt}"


def table(what: str, rows: Rows) -> str:
    if what == "kernels":
        return _kernel_table(rows)
    parts = [f"\n{case}\n{_step_table(group)}" for case, group in _cases(rows).items()]
    return "\n".join([*parts, "", _LEGEND])


def as_json(result: Mapping[str, Any]) -> str:
    """One row a line, with five digits."""

    def line(value: Mapping[str, Any]) -> str:
        return json.dumps(
            {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in value.items()}
        )

    def part(value: Any) -> str:
        if isinstance(value, Mapping):
            return line(value)
        return "[\n  " + ",\n  ".join(map(line, value)) + "\n]"

    return "{" + ",\n".join(f'"{name}": {part(value)}' for name, value in result.items()) + "}\n"


def plot(what: str, rows: Rows, path: Path) -> str:
    """Write the plot, and say so or why not."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "For a plot, run `pip install matplotlib`."
    figure = Figure(layout="constrained")
    (_plot_kernels if what == "kernels" else _plot_steps)(figure, rows)
    figure.savefig(path, dpi=90)
    return f"Wrote {path}."


def _cases(rows: Rows) -> dict[str, list[Mapping[str, Any]]]:
    cases: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        cases.setdefault(title(row), []).append(row)
    return cases


def _step_table(rows: Rows) -> str:
    steps = {row["method"]: row["step_seconds"] for row in rows}
    lines = [
        (
            *("method", "step ms", f"x {ALONE}", "speed-up", "bytes", "stats()", "messages"),
            *("codec ms", "wait ms", "break-even"),
        )
    ]
    for row in rows:
        step, ours = row["step_seconds"], "wire_bytes" in row
        if row["method"].startswith(FSDP):
            alone, dense = steps.get(FSDP_ALONE), steps.get(FSDP)
        else:
            alone, dense = steps.get(ALONE), steps.get(DENSE) or steps.get("ddp")
        lines.append(
            (
                row["method"],
                f"{step * 1e3:.0f}",
                f"{step / alone:.2f}" if alone else "",
                f"{dense / step:.2f}" if dense else "",
                format_bytes(row["counted_bytes"]),
                format_bytes(row["wire_bytes"]) if ours else "",
                f"{row['messages']:.0f}" if ours else "",
                f"{row['codec_seconds'] * 1e3:.1f}" if ours else "",
                f"{row['wait_seconds'] * 1e3:.1f}" if ours else "",
                format_speed(row["break_even_gbit"]) if "break_even_gbit" in row else "",
            )
        )
    return "\n".join([format_table(lines), *(row["note"] for row in rows if row.get("note"))])


def _kernel_table(rows: Rows) -> str:
    head = "codec", "back end", "values", "threads", "encode ms", "decode ms", "Python ms"
    lines = [
        (
            *(str(row[name]) for name in ("method", "back_end", "size", "threads")),
            f"{row['encode_seconds'] * 1e3:.3f}",
            f"{row['decode_seconds'] * 1e3:.3f}",
            f"{row['python_seconds'] * 1e3:.3f}",
            f"{row['encode_seconds'] / row['limit_seconds']:.2f} x {row['limit']:<5}",
            f"{row['decode_seconds'] / row['copy_seconds']:.2f} x copy_",
            format_speed(row["break_even_gbit"]),
        )
        for row in rows
    ]
    return format_table([(*head, "encode / limit", "decode / copy", "break-even"), *lines], left=2)


def _plot_steps(figure: Any, rows: Rows) -> None:
    cases = _cases(rows)
    columns = min(2, len(cases))
    lines = -(-len(cases) // columns)
    figure.set_size_inches(6 * columns, lines * (1 + 0.22 * max(map(len, cases.values()))))
    for number, (case, group) in enumerate(cases.items()):
        axes = figure.add_subplot(lines, columns, number + 1)
        names = [row["method"] for row in group]
        colours = ["darkgrey" if name in PEERS else "tab:blue" for name in names]
        bars = axes.barh(names, [row["step_seconds"] * 1e3 for row in group], color=colours)
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set(title=case, xlabel="ms a step")


def _plot_kernels(figure: Any, rows: Rows) -> None:
    largest = max(row["size"] for row in rows)
    shown = [row for row in rows if (row["size"], row["threads"]) == (largest, 1)]
    figure.set_size_inches(8, 4.5)
    axes = figure.add_subplot()
    for back_end in dict.fromkeys(row["back_end"] for row in shown):
        own = [row for row in shown if row["back_end"] == back_end]
        ratios = [row["encode_seconds"] / row["limit_seconds"] for row in own]
        axes.plot(ratios, [row["method"] for row in own], "o", label=back_end)
    axes.axvline(1, color="darkgrey")
    axes.invert_yaxis()
    axes.legend()
    axes.set(xscale="log", xlabel="encoding time over torch's add_ or copy_")
    axes.set_title(f"{largest:,} values, one thread or GPU")
