"""The rules about optimizers and sparse gradients, which hold in every front end."""

from __future__ import annotations

import dataclasses

from ..codecs import CastCodec, Codec, OneBitCodec, RandomKCodec, TopKCodec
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
# Below these shares of the values, a small network ended at more than twice dense training's loss.
_LEAST_RANDOM, _LEAST_TOP = 0.5, 0.05


class UnservedError(ValueError):
    """The model is distributed in a way that leaves no gradients to compress, and can train on."""


@dataclasses.dataclass(frozen=True)
class OptimizerTraits:
    momentum: float = 0.0  # or Adam's first beta
    weight_decay: float = 0.0
    adaptive: bool = False  # whether it divides by a second moment
    takes_differences: bool = False  # of successive gradients, as LBFGS does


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


def refuse_local_steps(options: Options, front_end: str, fix: str) -> None:
    if options.local_steps:
        raise ValueError(
            f"local_steps is for PyTorch's models and optimizers, and {front_end} does not take "
            f"it; leave it out, and {fix}"
        )


def refuse_doubling(options: Options, optimizer: OptimizerTraits) -> None:
    for name in ("momentum", "weight_decay"):
        ours, theirs = getattr(options, name), getattr(optimizer, name)
        if ours and theirs:
            setting = "first beta" if name == "momentum" and optimizer.adaptive else name
            raise ValueError(
                f"{name} would be applied twice: the compressor has {name}={ours} and the "
                f"optimizer's {setting} is {theirs}. Set one of them to 0."
            )


def refuse_unfit(codec: Codec, options: Options, optimizer: OptimizerTraits) -> None:
    """Refuse the pairs that diverge or stall where dense training does not."""
    if optimizer.takes_differences and not isinstance(codec, CastCodec):
        raise ValueError(
            f"LBFGS takes differences of gradients, which the noise of {codec.name} would swamp. "
            "Train it without compression, or with BF16()."
        )
    if not (optimizer.momentum or optimizer.adaptive) or options.momentum or not options.ef:
        return
    if isinstance(codec, RandomKCodec) and not _LEAST_RANDOM <= codec.k < 1:
        name, fix = f"RandomK({codec.k})", f", or a k of {_LEAST_RANDOM} or more"
    elif isinstance(codec, OneBitCodec) and not codec.rotate:
        name, fix = "OneBit(rotate=False)", ""
    elif isinstance(codec, TopKCodec) and optimizer.adaptive and not _LEAST_TOP <= codec.k < 1:
        name, fix = f"TopK({codec.k})", f", or a k of {_LEAST_TOP} or more"
    else:
        return
    kind = "an adaptive optimizer" if optimizer.adaptive else "an optimizer with momentum"
    raise ValueError(
        f"{name} sends most of a gradient late, and under {kind} training then diverges or "
        f"stalls. Use OneBit(), or Sketch() for fewer bytes{fix}."
    )


def advice(codec: Codec, options: Options, optimizer: OptimizerTraits) -> str | None:
    """A warning for a pair that trains, but that docs/choosing.md shows to lose accuracy."""
    sparse = isinstance(codec, (TopKCodec, RandomKCodec)) and options.ef and not options.momentum
    if sparse and optimizer.adaptive:
        return (
            f"{codec!r} with error feedback loses accuracy under an adaptive optimizer. "
            "Use compression=Quantize(bits=4, exchange='sharded') to stay closest to dense "
            "training, or compression=OneBit() or Sketch() for fewer bytes."
        )
    if sparse and optimizer.momentum:
        return (
            f"{codec!r} with error feedback loses accuracy under an optimizer with momentum. "
            f"Use compression=OneBit(ef=True), or add momentum={optimizer.momentum:g} to the "
            "compressor and set the optimizer's momentum to 0."
        )
    return None
