"""The table of the formats that code blocks. Triton compiles only the branch that is taken."""

from __future__ import annotations

import triton
import triton.language as tl

from . import blocks, sketch


@triton.jit
def send(
    x: tl.tensor,
    payload: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    key: tl.tensor,
    first_block: tl.tensor,
    form: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write a chunk's bytes. Give its scales, and the values that were sent, still rotated."""
    if form.scheme == "sketch":
        y = sketch.turn(blocks.flip(x, key, first_block), form.levels)
        scale, codes = sketch.quantize(y, form.levels)
        sketch.pack(payload, at, size, scale, codes, form.levels)
        sent = sketch.dequantize(scale, codes, form.levels)
    else:
        y = blocks.hadamard(blocks.flip(x, key, first_block)) if form.rotate else x
        scale, codes = blocks.quantize(y, size, key, first_block, form)
        blocks.pack(payload, at, size, scale, codes, form)
        sent = blocks.dequantize(scale, codes, form)
    return scale, sent


@triton.jit
def share(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, divisor: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    """One payload's values over `divisor`, still rotated."""
    if form.scheme == "sketch":
        scale, codes = sketch.unpack(payload, at, size, form.levels)
        y = sketch.dequantize(tl.div_rn(scale, divisor.to(tl.float32)), codes, form.levels)
    else:
        scale, codes = blocks.unpack(payload, at, size, form)
        y = blocks.dequantize(tl.div_rn(scale, divisor.to(tl.float32)), codes, form)
    return y
