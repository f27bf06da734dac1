"""Small trials that compare the kernels, as this machine compiles them, with the C library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .. import (
    FLOATS,
    SCALES_PADDING,
    Format,
    Kernels,
    Native,
    Table,
    Tensors,
    make_pieces,
    marks_size,
)

#: A trial yields the name of each kernel that it has run, with what that has left.
Trial = Callable[[Kernels], Iterator[tuple[str, list[Any]]]]

_SIZES = {torch.float32: 4700, torch.float16: 513, torch.bfloat16: 21}
_COUNT = 7
# The first tensor is a matrix, with a row that has no gradient.
_HEIGHT, _WIDTH, _UNTOUCHED = 47, 100, slice(200, 300)


def trials_of(formats: Iterable[Format]) -> dict[str, Trial]:
    """The trials of all that a codec of these formats launches, by the name of their subject."""
    trials: dict[str, Trial] = {"state": _state}
    for form in (FLOATS, *formats):
        trials[repr(form)] = functools.partial(_low_rank if form.rank else _coding, form)
    return trials


def failures(kernels: Kernels, trials: Mapping[str, Trial]) -> list[str]:
    """The kernels whose results differ."""
    wrong = []
    for subject, trial in trials.items():
        for (name, wanted), (_, got) in zip(trial(Native(1)), trial(kernels)):
            if not all(map(np.array_equal, map(_bits, wanted), map(_bits, got))):
                wrong.append(f"{name} ({subject})")
    return wrong


def _bits(value: Any) -> np.ndarray:
    tensor = torch.as_tensor(value, device="cpu").reshape(-1)
    return tensor.view(torch.uint8).numpy()


def _values(kernels: Kernels, size: int, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    values = torch.from_numpy(np.random.default_rng(seed).standard_normal(size, np.float32))
    return values.to(getattr(kernels, "device", "cpu"), dtype)


def _table(kernels: Kernels, form: Format) -> Table:
    """A ragged tensor of each dtype, with every kind of state."""
    sizes, everyone = list(_SIZES.values()), range(len(_SIZES))
    tensors = Tensors(sizes)
    tensors.step, tensors.mu, tensors.feedback_rate, tensors.loss_scale = 3, 0.9, 0.25, 4.0
    tensors.rows[["residual_scale", "momentum_scale", "decay_rate"]] = 0.7, 0.8, 0.1
    for seed, column in enumerate(("gradient", "weight")):
        tensors.bind(column, everyone, [_values(kernels, n, seed, t) for t, n in _SIZES.items()])
    for seed, column in enumerate(("residual", "momentum", "next_momentum", "decay"), 2):
        tensors.bind(column, everyone, [_values(kernels, size, seed) for size in sizes])
    widths = [_WIDTH * form.rotate, 0, 0]
    if form.rotate:
        lines = [_values(kernels, _WIDTH + _HEIGHT + SCALES_PADDING, seed) for seed in (10, 11)]
        tensors.bind_scales([0], lines[:1], lines[1:])
        for column in ("gradient", "momentum"):
            tensors.arrays[column][0][_UNTOUCHED] = 0  # type: ignore[index]
    lengths = np.array(
        [form.payload_size(n, _COUNT) + marks_size(n, w) for n, w in zip(sizes, widths)]
    )
    room = -(-lengths // 4) * 4
    pieces = make_pieces(
        tensor=everyone, size=sizes, count=_COUNT, length=lengths, start=room.cumsum() - room
    )
    pieces["first_block"], pieces["seed"] = 2**24 + 5, 2**63 + 99
    pieces["width"], pieces["height"] = widths, _HEIGHT * np.sign(widths)
    table = Table(tensors, pieces)
    table.bind_second_residuals([_values(kernels, size, 6) for size in sizes])
    return table


def _coding(form: Format, kernels: Kernels) -> Iterator[tuple[str, list[Any]]]:
    table = _table(kernels, form)
    arrays = table.tensors.arrays
    rows = kernels.zeros(3 * 4 * -(-table.payload_bytes // 4), "uint8").reshape(3, -1)
    table.tensors.squares = squares = kernels.zeros(1, "float64")
    for row in rows[:2]:
        kernels.encode(form, table, row)
    yield (
        "encode",
        [rows, kernels.cast(squares, "float32"), *arrays["residual"], *arrays["next_momentum"]],
    )
    kernels.recode(form, table, rows[:2], rows[2])
    yield "recode", [rows, *table.second_residuals]
    finite = bool(kernels.decode(form, table, rows))
    yield "decode", [finite, *arrays["mean"], *arrays["residual"]]


def _state(kernels: Kernels) -> Iterator[tuple[str, list[Any]]]:
    table = _table(kernels, FLOATS)
    arrays = table.tensors.arrays
    sums = kernels.zeros(3 * len(table), "int64").reshape(3, -1)
    table.checksums = sums[0]
    yield "accumulate", [bool(kernels.accumulate(table)), *arrays["residual"]]
    for table.checksums in sums[1:]:
        kernels.checksum(table)
        arrays["gradient"][0][-1] *= 2  # type: ignore[index]
    yield "checksum", [sums[1:] == sums[0]]
    kernels.advance_decay(table)
    yield "advance_decay", list(arrays["decay"])
    for seed, column in enumerate(("silent", "woken"), 12):  # Only the first word has bits set.
        words = [_values(kernels, -(-size // 32), seed) for size in _SIZES.values()]
        words[0][1:] = words[1][:] = words[2][:] = 0
        table.tensors.bind(column, range(len(words)), words)
    yield "find_woken", [bool(kernels.find_woken(table)), *arrays["woken"]]
    kernels.zero_silent(table)
    yield "zero_silent", [*arrays["mean"], *table.second_residuals]
    sides = np.array([_WIDTH, _HEIGHT])
    lines = make_pieces(
        size=sides, count=sides[::-1], width=[0, _WIDTH], length=4 * sides, start=[0, 4 * _WIDTH]
    )
    kernels.sample_squares(
        Table(table.tensors, lines), out := kernels.zeros(4 * sides.sum(), "uint8")
    )
    yield "sample_squares", [out]
    x, halves = kernels.adopt(_values(kernels, 4700, 7)), kernels.zeros(9400, "uint8")
    kernels.narrow("bfloat16", x, halves)
    yield "narrow", [halves]
    yield "mean", [bool(kernels.mean("bfloat16", halves.reshape(5, -1), 0, x[:940])), x]


def _low_rank(form: Format, kernels: Kernels) -> Iterator[tuple[str, list[Any]]]:
    table = _table(kernels, form)
    factors = kernels.adopt(_values(kernels, table.payload_bytes // 4, 8))
    finite = bool(kernels.decode(form, table, kernels.bitcast(factors, "uint8")[None]))
    yield "expand", [finite, *table.tensors.arrays["mean"], *table.tensors.arrays["residual"]]
    rows, wanted = kernels.adopt(_values(kernels, 3 * 4700, 9)).reshape(3, -1), Native(1)
    before = np.array(rows.tolist(), np.float32)
    kernels.orthonormalize(rows)
    wanted.orthonormalize(before)  # Its sums keep no order, so only nearness counts.
    yield "orthonormalize", [np.allclose(rows.tolist(), before, atol=1e-6)]
