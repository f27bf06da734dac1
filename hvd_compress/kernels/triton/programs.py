"""The Triton kernels. c_src/hvdc.h states what each one computes.

Program n of a launch takes chunk n of a table. `pieces` and `tensors` are the addresses of the
table's rows, and the pieces follow a pair of int32 for each chunk: its piece and its tensor. Only
the format is a constant. All else is an argument or in those rows, so nothing compiles again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..table import PIECE, TENSOR
from . import formats, matrices
from .blocks import block_sum, flip, hadamard, plane_words, repeat, split_mix
from .values import (
    BLOCK,
    CHUNK,
    FLOAT16,
    FLOAT16_OVERFLOW,
    FLOAT32,
    INFINITY,
    LANES,
    ROWS,
    SAMPLES,
    TRIM_STEPS,
    blocks,
    gather,
    lanes,
    load,
    load_bits,
    magnitude,
    mean_of,
    momentum_after,
    pointer,
    report,
    store,
    tile,
)


def _columns(row: Any, *names: str) -> list[tl.constexpr]:
    """Where these columns are, each counted in values of its own type."""
    return [tl.constexpr(row.fields[name][1] // row[name].itemsize) for name in names]


_PIECE_BYTES, _TENSOR_BYTES = tl.constexpr(PIECE.itemsize), tl.constexpr(TENSOR.itemsize)
_OFFSET, _SIZE, _START, _COUNT = _columns(PIECE, "offset", "size", "start", "count")
_FIRST_BLOCK, _FIRST_CHUNK, _SEED = _columns(PIECE, "first_block", "first_chunk", "seed")
_WIDTH, _HEIGHT, _ORIGIN = _columns(PIECE, "width", "height", "origin")
_SCALES, _INVERSES, _SILENT, _WOKEN = _columns(TENSOR, "scales", "inverses", "silent", "woken")
_GRADIENT, _MEAN, _WEIGHT, _DECAY = _columns(TENSOR, "gradient", "mean", "weight", "decay")
_RESIDUAL, _MOMENTUM, _NEXT_MOMENTUM = _columns(TENSOR, "residual", "momentum", "next_momentum")
_RESIDUAL_SCALE, _MOMENTUM_SCALE = _columns(TENSOR, "residual_scale", "momentum_scale")
_DECAY_RATE, _DTYPE, _WEIGHT_DTYPE = _columns(TENSOR, "decay_rate", "dtype", "weight_dtype")


def _kernel(function: Callable[..., None]) -> Any:
    """Triton would otherwise compile again for an integer that is 1 or a multiple of 16."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation != "tl.constexpr"]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def _locate(pieces: tl.tensor, tensors: tl.tensor) -> tuple[tl.tensor, ...]:
    """The piece's number and row, its tensor's row, and the chunk: `size` values from value `at`
    of the piece, which is value `offset` of the tensor.
    """
    pair = pointer(pieces, tl.int32) + 2 * (tl.program_id(0) - tl.num_programs(0))
    number, index = tl.load(pair).to(tl.int64), tl.load(pair + 1).to(tl.int64)
    piece = pointer(pieces + number * _PIECE_BYTES, tl.int64)
    tensor = pointer(tensors + index * _TENSOR_BYTES, tl.int64)
    at = (tl.program_id(0) - tl.load(piece + _FIRST_CHUNK)) * CHUNK
    size = tl.minimum(tl.load(piece + _SIZE) - at, CHUNK).to(tl.int32)
    return number, piece, tensor, at, tl.load(piece + _OFFSET) + at, size


@triton.jit
def _column(tensor: tl.tensor, column: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(tensor.to(tl.pointer_type(dtype)) + column)


@triton.jit
def _key(piece: tl.tensor, counter: tl.tensor, form: tl.constexpr) -> tl.tensor:
    return split_mix(tl.load(piece + _SEED), counter // 2 * 2 if form.kept_share < 1 else counter)


@triton.jit
def _scaled(
    x: tl.tensor, lines: tl.tensor, piece: tl.tensor, at: tl.tensor, size: tl.tensor
) -> tl.tensor:
    first, width = tl.load(piece + _ORIGIN) + at, tl.load(piece + _WIDTH)
    return matrices.scaled(x, tl.load(lines), first, size, width, tl.load(piece + _HEIGHT))


@triton.jit
def _marks_start(piece: tl.tensor, at: tl.tensor, form: tl.constexpr) -> tl.tensor:
    coded = (tl.load(piece + _SIZE) + BLOCK - 1) // BLOCK * form.block_bytes
    before = at // CHUNK * matrices.marks_length(CHUNK, tl.load(piece + _WIDTH))
    return tl.load(piece + _START) + coded + before


@triton.jit
def _untouched(
    piece: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    payloads: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    untouched, width = tile() < 0, tl.load(piece + _WIDTH)
    if width != 0:
        marks, first = payloads + _marks_start(piece, at, form), tl.load(piece + _ORIGIN) + at
        untouched = matrices.untouched(marks, stride, count, first, size, width)
    return untouched


@triton.jit
def _give_back(
    y: tl.tensor, dropped: tl.tensor, residual: tl.tensor, offset: tl.tensor, size: tl.tensor
) -> None:
    if residual != 0:
        before = load(residual, FLOAT32, offset, size)
        store(residual, FLOAT32, offset, size, tl.where(dropped, before + y, before))


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lanes(1) == 0, block_sum(x * x), 0.0).to(tl.float64))


@triton.jit
def _trim_idle(
    x: tl.tensor, tensor: tl.tensor, offset: tl.tensor, size: tl.tensor, rate: tl.tensor
) -> None:
    residual = tl.load(tensor + _RESIDUAL)
    if residual != 0:
        before = load(residual, FLOAT32, offset, size)
        share = (_column(tensor, _RESIDUAL_SCALE, tl.float32) * rate).to(tl.float64)
        fresh = _squares(x)
        if (fresh > 0) & (share * share * _squares(tl.where(x == 0, before, 0.0)) > 4 * fresh):
            store(residual, FLOAT32, offset, size, tl.where(x == 0, 0.0, before))
            tl.debug_barrier()


@triton.jit
def _read_gradient(
    number: tl.tensor,
    tensor: tl.tensor,
    at: tl.tensor,
    offset: tl.tensor,
    size: tl.tensor,
    checksums: tl.tensor,
    squares: tl.tensor,
) -> tl.tensor:
    g = load(tl.load(tensor + _GRADIENT), _column(tensor, _DTYPE, tl.int16), offset, size)
    if checksums != 0:
        terms = g.to(tl.int32, bitcast=True).to(tl.int64) * (2 * (at + tile()) + 1)
        tl.atomic_add(pointer(checksums, tl.int64) + number, tl.sum(terms), sem="relaxed")
    if squares != 0:
        tl.atomic_add(pointer(squares, tl.float64), _squares(g), sem="relaxed")
    return g


@triton.jit
def _with_momentum(
    g: tl.tensor, tensor: tl.tensor, offset: tl.tensor, size: tl.tensor, mu: tl.tensor
) -> tl.tensor:
    momentum = tl.load(tensor + _MOMENTUM)
    if momentum != 0:
        before = load(momentum, FLOAT32, offset, size)
        after = momentum_after(g, before, _column(tensor, _MOMENTUM_SCALE, tl.float32))
        store(tl.load(tensor + _NEXT_MOMENTUM), FLOAT32, offset, size, after)
        g += after * mu
    return g


@triton.jit
def _send(
    x: tl.tensor,
    untouched: tl.tensor,
    piece: tl.tensor,
    tensor: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    residual: tl.tensor,
    offset: tl.tensor,
    payload: tl.tensor,
    errors: tl.tensor,
    counter: tl.tensor,
    feedback_rate: tl.tensor,
    wire: tl.tensor,
    form: tl.constexpr,
) -> None:
    """Encode x with feedback. `errors` may take each chunk's squared error and squared norm.

    Receivers will drop the `untouched` values, so those stay in the residual.
    """
    own = payload + tl.load(piece + _START)
    total = x
    if form.kept_share < 1:
        x *= tl.where(counter % 2 != 0, form.kept_share, 1.0)
    if residual != 0:
        carried = load(residual, FLOAT32, offset, size)
        carried *= _column(tensor, _RESIDUAL_SCALE, tl.float32)
        total += carried
        carried = tl.where(untouched, 0.0, carried)
        x = total if form.scheme == "cast" else x + carried * feedback_rate
    if form.scheme == "cast":
        sent = store(own, wire, at, size, x)
        left = total - sent
    else:
        key = _key(piece, counter, form)
        first_block = tl.load(piece + _FIRST_BLOCK) + at // BLOCK
        offered = x
        if form.rotate:
            if form.kept_share == 1:
                offered = tl.where(untouched, 0.0, x)
            offered = _scaled(offered, tensor + _INVERSES, piece, at, size)
        scale, sent = formats.send(offered, own, at, size, key, first_block, form)
        if form.rotate:
            sent = flip(hadamard(sent), key, first_block)
            sent = _scaled(sent, tensor + _SCALES, piece, at, size)
        left = tl.where(untouched, total, tl.where(repeat(scale == scale), total - sent, 0.0))
    if residual != 0:
        store(residual, FLOAT32, offset, size, left)
    if errors != 0:
        error = tl.where(tile() < size, sent - x, 0.0)
        pair = pointer(errors, tl.float32) + 2 * tl.program_id(0)
        tl.store(pair, tl.sum(error * error))
        tl.store(pair + 1, tl.sum(x * x))


@triton.jit
def _receive(
    piece: tl.tensor,
    tensor: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    payloads: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    counter: tl.tensor,
    wire: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    """The sum of `count` payloads, in rank order, over `divisor`."""
    own = payloads + tl.load(piece + _START)
    if form.scheme == "cast":
        y = mean_of(own, stride, count, divisor, wire, at, size)
    else:
        # Adding to a negative zero keeps every bit of the first payload's values.
        y = (tile() * 0 + -0x80000000).to(tl.float32, bitcast=True)
        row = tl.full((), 0, tl.int64)
        while row < count:
            y += formats.share(own + row * stride, at, size, divisor, form)
            row += 1
        if form.rotate:
            key = _key(piece, counter, form)
            y = flip(hadamard(y), key, tl.load(piece + _FIRST_BLOCK) + at // BLOCK)
            y = _scaled(y, tensor + _SCALES, piece, at, size)
    return y


@triton.jit
def _write_mean(
    y: tl.tensor,
    tensor: tl.tensor,
    offset: tl.tensor,
    size: tl.tensor,
    flags: tl.tensor,
    veto: tl.tensor,
    mu: tl.tensor,
    loss_scale: tl.tensor,
    factor: tl.tensor,
) -> None:
    mean = tl.load(tensor + _MEAN)
    dtype = _column(tensor, _DTYPE, tl.int16)
    finite = magnitude(y) < INFINITY
    if veto != 0:
        mean = tl.where(tl.load(pointer(veto, tl.int8)) != 0, 0, mean)
    if mean != 0:
        y *= factor
        limit = tl.where(dtype == FLOAT16, FLOAT16_OVERFLOW, INFINITY)
        finite &= (magnitude(y) < limit) | (tile() >= size)
        weight = tl.load(tensor + _WEIGHT)
        if weight != 0:
            w = load(weight, _column(tensor, _WEIGHT_DTYPE, tl.int16), offset, size)
            d = w * _column(tensor, _DECAY_RATE, tl.float32)
            decay = tl.load(tensor + _DECAY)
            if decay != 0:
                after = momentum_after(d, load(decay, FLOAT32, offset, size), mu)
                d = (d + after * mu) * loss_scale
            y += d
        store(mean, dtype, offset, size, y)
    report(flags, finite)


@_kernel
def encode(
    pieces: tl.int64,
    tensors: tl.int64,
    payload: tl.int64,
    checksums: tl.int64,
    squares: tl.int64,
    errors: tl.int64,
    counter: tl.int64,
    mu: tl.float32,
    feedback_rate: tl.float32,
    wire: tl.int32,
    form: tl.constexpr,
) -> None:
    number, piece, tensor, at, offset, size = _locate(pieces, tensors)
    g = _read_gradient(number, tensor, at, offset, size, checksums, squares)
    x = _with_momentum(g, tensor, offset, size, mu)
    if form.rotate:
        width, first = tl.load(piece + _WIDTH), tl.load(piece + _ORIGIN) + at
        if width != 0:
            matrices.mark_rows(x, payload + _marks_start(piece, at, form), first, size, width)
            if counter // 2 % TRIM_STEPS == 0:
                _trim_idle(x, tensor, offset, size, feedback_rate)
    e, rate, none = tl.load(tensor + _RESIDUAL), feedback_rate, tile() < 0
    _send(x, none, piece, tensor, at, size, e, offset, payload, errors, counter, rate, wire, form)


@_kernel
def recode(
    pieces: tl.int64,
    tensors: tl.int64,
    second_residuals: tl.int64,
    payloads: tl.int64,
    stride: tl.int64,
    count: tl.int64,
    reply: tl.int64,
    counter: tl.int64,
    feedback_rate: tl.float32,
    wire: tl.int32,
    form: tl.constexpr,
) -> None:
    number, piece, tensor, at, _, size = _locate(pieces, tensors)
    residual = tl.load(pointer(second_residuals, tl.int64) + number)
    residual = tl.where(tl.load(tensor + _RESIDUAL) != 0, residual, 0)
    y = _receive(piece, tensor, at, size, payloads, stride, count, count, counter, wire, form)
    if form.kept_share == 1:  # Otherwise the last block keeps its padding, as in c_src/table.c.
        y = tl.where(tile() < size, y, 0.0)
    untouched = tile() < 0
    if form.rotate:
        untouched = _untouched(piece, at, size, payloads, stride, count, form)
        width = tl.load(piece + _WIDTH)
        if width != 0:
            start, length = _marks_start(piece, at, form), matrices.marks_length(size, width)
            matrices.join_marks(payloads + start, stride, count, reply + start, length)
    rate, second = feedback_rate, counter + 1
    _send(y, untouched, piece, tensor, at, size, residual, at, reply, 0, second, rate, wire, form)


@_kernel
def decode(
    pieces: tl.int64,
    tensors: tl.int64,
    payloads: tl.int64,
    stride: tl.int64,
    count: tl.int64,
    divisor: tl.int64,
    counter: tl.int64,
    flags: tl.int64,
    veto: tl.int64,
    mu: tl.float32,
    loss_scale: tl.float32,
    factor: tl.float32,
    wire: tl.int32,
    form: tl.constexpr,
) -> None:
    _, piece, tensor, at, offset, size = _locate(pieces, tensors)
    y = _receive(piece, tensor, at, size, payloads, stride, count, divisor, counter, wire, form)
    if form.rotate:
        untouched = _untouched(piece, at, size, payloads, stride, count, form)
        if tl.max(untouched.to(tl.int32)) != 0:
            residual = tl.where(counter % 2 == 0, tl.load(tensor + _RESIDUAL), 0)
            _give_back(y, untouched, residual, offset, size)
            y = tl.where(untouched, 0.0, y)
    _write_mean(y, tensor, offset, size, flags, veto, mu, loss_scale, factor)


@_kernel
def expand(
    pieces: tl.int64,
    tensors: tl.int64,
    payload: tl.int64,
    rank: tl.int64,
    flags: tl.int64,
    veto: tl.int64,
    mu: tl.float32,
    loss_scale: tl.float32,
    factor: tl.float32,
) -> None:
    """Decode the product of two factors, and take it out of the residual."""
    _, piece, tensor, at, offset, size = _locate(pieces, tensors)
    width = tl.load(piece + _COUNT)
    height = (tl.load(piece + _SIZE) + width - 1) // width
    factors = pointer(payload + tl.load(piece + _START), tl.float32)
    rows, columns = matrices.rows_and_columns(at, width)
    inside = tile() < size
    y = (tile() * 0 + -0x80000000).to(tl.float32, bitcast=True)
    term = tl.full((), 0, tl.int64)
    while term < rank:
        left = tl.load(factors + term * height + at // width + rows, inside, 0.0)
        y += left * tl.load(factors + rank * height + term * width + columns, inside, 0.0)
        term += 1
    residual = tl.load(tensor + _RESIDUAL)
    if residual != 0:
        store(residual, FLOAT32, offset, size, load(residual, FLOAT32, offset, size) - y)
    _write_mean(y, tensor, offset, size, flags, veto, mu, loss_scale, factor)


@_kernel
def accumulate(
    pieces: tl.int64,
    tensors: tl.int64,
    checksums: tl.int64,
    squares: tl.int64,
    flags: tl.int64,
    mu: tl.float32,
) -> None:
    number, _, tensor, at, offset, size = _locate(pieces, tensors)
    g = _read_gradient(number, tensor, at, offset, size, checksums, squares)
    x = _with_momentum(g, tensor, offset, size, mu)
    residual = tl.load(tensor + _RESIDUAL)
    if residual != 0:
        x += load(residual, FLOAT32, offset, size) * _column(tensor, _RESIDUAL_SCALE, tl.float32)
        store(residual, FLOAT32, offset, size, x)
    report(flags, magnitude(x) < INFINITY)


@_kernel
def checksum(pieces: tl.int64, tensors: tl.int64, checksums: tl.int64, squares: tl.int64) -> None:
    number, _, tensor, at, offset, size = _locate(pieces, tensors)
    _read_gradient(number, tensor, at, offset, size, checksums, squares)


@_kernel
def advance_decay(
    pieces: tl.int64, tensors: tl.int64, scale: tl.float32, divisor: tl.float32
) -> None:
    _, _, tensor, _, offset, size = _locate(pieces, tensors)
    weight, decay = tl.load(tensor + _WEIGHT), tl.load(tensor + _DECAY)
    if (weight != 0) & (decay != 0):
        w = load(weight, _column(tensor, _WEIGHT_DTYPE, tl.int16), offset, size)
        d = w * tl.div_rn(_column(tensor, _DECAY_RATE, tl.float32), divisor)
        after = momentum_after(d, load(decay, FLOAT32, offset, size), scale)
        store(decay, FLOAT32, offset, size, after)


@_kernel
def find_woken(pieces: tl.int64, tensors: tl.int64, flags: tl.int64) -> None:
    """A program's flag is cleared if it has found any."""
    _, _, tensor, _, offset, size = _locate(pieces, tensors)
    woken = load_bits(tl.load(tensor + _SILENT), offset, size)
    if tl.max(woken.to(tl.int32)) != 0:
        g = load(tl.load(tensor + _GRADIENT), _column(tensor, _DTYPE, tl.int16), offset, size)
        heard, momentum = g != 0, tl.load(tensor + _MOMENTUM)
        if momentum != 0:
            heard |= load(momentum, FLOAT32, offset, size) != 0
        woken &= heard
    words = blocks(1) * ROWS + lanes(1)
    out = pointer(tl.load(tensor + _WOKEN), tl.int32) + offset // LANES + words
    tl.store(out, plane_words(woken.to(tl.int32)), (lanes(1) < ROWS) & (words * LANES < size))
    report(flags, woken == 0)


@_kernel
def zero_silent(
    pieces: tl.int64, tensors: tl.int64, second_residuals: tl.int64, gain: tl.float32
) -> None:
    number, _, tensor, at, offset, size = _locate(pieces, tensors)
    silent = load_bits(tl.load(tensor + _SILENT), offset, size)
    if tl.max(silent.to(tl.int32)) != 0:
        mean, dtype = tl.load(tensor + _MEAN), _column(tensor, _DTYPE, tl.int16)
        y = load(mean, dtype, offset, size)
        second = tl.load(pointer(second_residuals, tl.int64) + number)
        residual = tl.where(second != 0, second, tl.load(tensor + _RESIDUAL))
        _give_back(y * gain, silent, residual, tl.where(second != 0, at, offset), size)
        store(mean, dtype, offset, size, tl.where(silent, 0.0, y))


@_kernel
def sample_squares(pieces: tl.int64, tensors: tl.int64, out: tl.int64, counter: tl.int64) -> None:
    _, piece, tensor, at, _, size = _locate(pieces, tensors)
    count, of_rows = tl.load(piece + _COUNT), tl.load(piece + _WIDTH) != 0
    samples = tl.minimum(count, SAMPLES)
    first = (split_mix(tl.load(piece + _SEED), counter) >> 1).to(tl.int64) % count
    lines = (at + tile()) * tl.where(of_rows, count, 1)
    spread, stride = tl.where(of_rows, samples, count), tl.where(of_rows, 1, tl.load(piece + _SIZE))
    mean, dtype = tl.load(tensor + _MEAN), _column(tensor, _DTYPE, tl.int16)
    sums, inside = tl.full((CHUNK,), 0.0, tl.float32), tile() < size
    number = tl.full((), 0, tl.int64)
    while number < samples:
        x = gather(
            mean, dtype, lines + (first + number * spread // samples) % count * stride, inside
        )
        sums += x * x
        number += 1
    store(out + tl.load(piece + _START), FLOAT32, at, size, sums)


@_kernel
def narrow(x: tl.int64, length: tl.int64, payload: tl.int64, wire: tl.int32) -> None:
    at = tl.program_id(0).to(tl.int64) * CHUNK
    size = tl.minimum(length - at, CHUNK).to(tl.int32)
    store(payload, wire, at, size, load(x, FLOAT32, at, size))


@_kernel
def mean(
    rows: tl.int64,
    stride: tl.int64,
    count: tl.int64,
    wire: tl.int32,
    out: tl.int64,
    length: tl.int64,
    flags: tl.int64,
) -> None:
    at = tl.program_id(0).to(tl.int64) * CHUNK
    size = tl.minimum(length - at, CHUNK).to(tl.int32)
    y = mean_of(rows, stride, count, count, wire, at, size)
    store(out, FLOAT32, at, size, y)
    report(flags, magnitude(y) < INFINITY)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, length: tl.tensor) -> tl.tensor:
    total = tl.full((), 0, tl.float64)
    at = tl.full((), 0, tl.int64)
    while at < length:
        x, y = load(a, FLOAT32, at, length - at), load(b, FLOAT32, at, length - at)
        total += tl.sum(x.to(tl.float64) * y.to(tl.float64))
        at += CHUNK
    return total


@triton.jit
def _take_out(row: tl.tensor, done: tl.tensor, length: tl.tensor) -> None:
    share = _dot(row, done, length).to(tl.float32)
    at = tl.full((), 0, tl.int64)
    while at < length:
        x, y = load(row, FLOAT32, at, length - at), load(done, FLOAT32, at, length - at)
        store(row, FLOAT32, at, length - at, x - y * share)
        at += CHUNK
    tl.debug_barrier()


@triton.jit
def _settle_row(rows: tl.tensor, index: tl.tensor, length: tl.tensor) -> None:
    """Take the earlier rows out of this one twice, and scale what is left unless that is noise."""
    row = rows + 4 * index * length
    before = _dot(row, row, length)
    turn = tl.full((), 0, tl.int64)
    while turn < 2 * index:
        _take_out(row, rows + 4 * tl.where(turn < index, turn, turn - index) * length, length)
        turn += 1
    after = _dot(row, row, length)
    scale = tl.where(after <= before * 1e-12, 0.0, 1 / tl.sqrt(after))
    at = tl.full((), 0, tl.int64)
    while at < length:
        x = load(row, FLOAT32, at, length - at).to(tl.float64)
        store(row, FLOAT32, at, length - at, (x * scale).to(tl.float32))
        at += CHUNK
    tl.debug_barrier()


@_kernel
def orthonormalize(rows: tl.int64, count: tl.int64, length: tl.int64) -> None:
    """One program does it all. Barriers show each thread what the others have stored.

    Each loop has a function of its own, since Triton 3.4 crashes on nested ones.
    """
    index = tl.full((), 0, tl.int64)
    while index < count:
        _settle_row(rows, index, length)
        index += 1
