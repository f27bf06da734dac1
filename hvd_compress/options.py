"""The options that all compressors share, checked and with their defaults resolved."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from . import validation
from .codecs import Codec

DEFAULT_BUCKET_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Options:
    ef: str | bool  # "vanilla", "corrected" or False
    momentum: float
    weight_decay: float
    warmup_steps: int
    min_bytes: int
    exclude: tuple[str, ...]
    wire_dtype: str
    exchange: str
    bucket_bytes: int
    seed: int
    threads: int | None
    loss_scale: Any

    def current_scale(self) -> float:
        source = self.loss_scale
        return 1.0 if source is None else float(getattr(source, "get_scale", source)())

    def config(self) -> dict[str, Any]:
        """All but `loss_scale`, which is a live object, in JSON's types."""
        values = {name: getattr(self, name) for name in NAMES if name != "loss_scale"}
        return {**values, "exclude": list(self.exclude)}


NAMES = tuple(field.name for field in dataclasses.fields(Options))


def resolve(codec: Codec, given: Mapping[str, Any]) -> Options:
    """Check what a user gave. None stands for an option's default."""
    for name in given:
        if name not in NAMES:
            hint = validation.nearest(name, [*NAMES, *codec._option_names()])
            raise TypeError(f"{codec.name} has no option {name!r}; {hint}")

    def get(name: str, default: Any) -> Any:
        return default if given.get(name) is None else given[name]

    ef: Any = validation.choice(
        "ef", get("ef", codec.biased), (True, False, "vanilla", "corrected")
    )
    threads, loss_scale = given.get("threads"), given.get("loss_scale")
    if not (loss_scale is None or callable(getattr(loss_scale, "get_scale", loss_scale))):
        raise TypeError(f"loss_scale must be a GradScaler or a callable, not {loss_scale!r}")
    return Options(
        ef="vanilla" if ef is True else ef,
        momentum=validation.number("momentum", get("momentum", 0), below=1),
        weight_decay=validation.number("weight_decay", get("weight_decay", 0)),
        warmup_steps=validation.integer("warmup_steps", get("warmup_steps", 0)),
        min_bytes=validation.integer("min_bytes", get("min_bytes", codec.default_min_bytes)),
        exclude=_patterns(get("exclude", ())),
        wire_dtype=validation.choice(
            f"wire_dtype of {codec.name}", get("wire_dtype", codec.wire_dtype), codec.wire_dtypes
        ),
        exchange=validation.choice(
            f"exchange of {codec.name}", get("exchange", "auto"), ("auto", *exchanges_of(codec))
        ),
        bucket_bytes=validation.integer(
            "bucket_bytes", get("bucket_bytes", DEFAULT_BUCKET_BYTES), 1
        ),
        seed=validation.integer("seed", get("seed", 0)),
        threads=None if threads is None else validation.integer("threads", threads, 1),
        loss_scale=loss_scale,
    )


def exchanges_of(codec: Codec) -> tuple[str, ...]:
    """The exchanges that a codec allows and can really take part in."""
    for name in codec.exchanges:
        validation.choice(f"{codec.name}'s exchanges", name, ("gather", "sharded", "allreduce"))
    usable = tuple(name for name in codec.exchanges if codec.splittable or name != "sharded")
    if not usable:
        raise ValueError(
            f"{codec.name} allows no exchange; one that is not splittable needs gather"
        )
    return usable


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = (
        tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must be name patterns such as ['embed*'], not {value!r}")
    return patterns
