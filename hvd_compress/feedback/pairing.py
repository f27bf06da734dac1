"""Which pairs of compressor and optimizer are wrong, and which are known to train worse."""

from __future__ import annotations

import dataclasses

from ..codecs import Codec, OneBitCodec, RandomKCodec, TopKCodec
from ..options import Options


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    momentum: float = 0.0  # or Adam's first beta
    weight_decay: float = 0.0
    adaptive: bool = False  # whether it divides by a second moment


def refuse_doubling(options: Options, optimizer: OptimizerTraits) -> None:
    for name in ("momentum", "weight_decay"):
        ours, theirs = getattr(options, name), getattr(optimizer, name)
        if ours and theirs:
            setting = "first beta" if name == "momentum" and optimizer.adaptive else name
            raise ValueError(
                f"{name} would be applied twice: the compressor has {name}={ours} and the "
                f"optimizer's {setting} is {theirs}. Set one of them to 0."
            )


def advice(codec: Codec, options: Options, optimizer: OptimizerTraits) -> str | None:
    """A warning for a pair that docs/choosing.md shows to lose accuracy."""
    if not options.ef or options.momentum:
        return None
    plain_signs = isinstance(codec, OneBitCodec) and not codec.rotate
    sparse = isinstance(codec, (TopKCodec, RandomKCodec))
    if optimizer.adaptive and (plain_signs or sparse):
        return (
            f"{codec!r} with error feedback loses accuracy under an adaptive optimizer. "
            "Use compression=Quantize(bits=4, exchange='sharded') to match dense training, or "
            "compression=OneBit() for the fewest bytes."
        )
    if optimizer.momentum and (plain_signs or sparse):
        return (
            f"{codec!r} with error feedback loses accuracy under an optimizer with momentum. "
            f"Use compression=OneBit(ef=True), or add momentum={optimizer.momentum:g} to the "
            "compressor and set the optimizer's momentum to 0."
        )
    return None
