"""The rules about optimizers and sparse gradients, which hold in every front end."""

from __future__ import annotations

import dataclasses

from ..codecs import Codec, OneBitCodec, RandomKCodec, TopKCodec
from ..config.options import Options

OP_REFUSAL = (
    "compressed gradients can only be averaged or summed. Use op=hvd.Average or op=hvd.Sum, or "
    "for Adasum and the other ops, Horovod's own Compression."
)
ACCUMULATION_REFUSAL = (
    "the compressor's momentum and weight_decay would count twice in a second exchange of "
    "gradients that already hold a mean. Accumulate under DDP's no_sync(), under a whole sharded "
    "model's set_requires_all_reduce(False), or with Horovod's backward_passes_per_step."
)


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    momentum: float = 0.0  # or Adam's first beta
    weight_decay: float = 0.0
    adaptive: bool = False  # whether it divides by a second moment


def moves_every_weight(options: Options) -> bool:
    """Whether the compressor does part of the optimizer's work, for rows without a gradient too.

    Then even one rank needs an exchange, and sparse gradients are sent densely in every front end.
    """
    return bool(options.momentum or options.weight_decay)


def refuse_bypass(options: Options, what: str, fix: str = "") -> None:
    """Refuse gradients that go around the exchange, if the optimizer alone cannot update them."""
    if moves_every_weight(options):
        raise ValueError(
            f"the compressor's momentum and weight_decay would not reach {what}; "
            f"{fix}leave both to the optimizer"
        )


def require_rate(options: Options, front_end: str, fix: str) -> None:
    """Refuse corrected feedback where no learning rate can be seen."""
    if options.ef == "corrected":
        raise ValueError(f"ef='corrected' needs a learning rate, which {front_end} lacks; {fix}")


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
            "Use compression=Quantize(bits=4, exchange='sharded') to stay closest to dense "
            "training, or compression=OneBit() or Sketch() for fewer bytes."
        )
    if optimizer.momentum and (plain_signs or sparse):
        return (
            f"{codec!r} with error feedback loses accuracy under an optimizer with momentum. "
            f"Use compression=OneBit(ef=True), or add momentum={optimizer.momentum:g} to the "
            "compressor and set the optimizer's momentum to 0."
        )
    return None
