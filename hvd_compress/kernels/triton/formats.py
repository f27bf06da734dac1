"""The table of the formats that code blocks. Triton compiles only the branch that is taken."""

from __future__ import annotations

import triton
import triton.language as tl

from . import blocks, sketch


@triton.jit
def send(
    x: tl.tensor, payload: tl.tensor, at: tl.tensor, size: tl.tensor, key: tl.tensor,
    first_block: tl.tensor, scheme: tl.constexpr, scaling: tl.constexpr, bits: tl.constexpr,
    levels: tl.constexpr, rotate: tl.constexpr, shrink: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Write a chunk's bytes. Give its scales, and the values that were sent, still rotated."""
    if scheme == "sketch":
        y = sketch.turn(blocks.flip(x, key, first_block), levels)
        scale, codes = sketch.quantize(y, levels)
        sketch.pack(payload, at, size, scale, codes, levels)
        sent = sketch.dequantize(scale, codes, levels)
    else:
        y = blocks.hadamard(blocks.flip(x, key, first_block)) if rotate else x
        scale, codes = blocks.quantize(
            y, size, key, first_block, scheme, scaling, bits, levels, rotate, shrink
        )
        blocks.pack(payload, at, size, scale, codes, scheme, bits)
        sent = blocks.dequantize(scale, codes, scheme, bits, levels, rotate)
    return scale, sent


@triton.jit
def share(
    payload: tl.tensor, at: tl.tensor, size: tl.tensor, divisor: tl.tensor, scheme: tl.constexpr,
    bits: tl.constexpr, levels: tl.constexpr, rotate: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One payload's values over `divisor`, still rotated."""
    if scheme == "sketch":
        scale, codes = sketch.unpack(payload, at, size, levels)
        y = sketch.dequantize(tl.div_rn(scale, divisor), codes, levels)
    else:
        scale, codes = blocks.unpack(payload, at, size, scheme, bits)
        y = blocks.dequantize(tl.div_rn(scale, divisor), codes, scheme, bits, levels, rotate)
    return y
