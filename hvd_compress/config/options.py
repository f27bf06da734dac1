"""The options that all compressors share, checked and with their defaults resolved."""

from __future__ import annotations

import dataclasses
import numbers
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..codecs import Codec, OneBitCodec, option_names
from ..kernels import BLOCK
from . import validation

CONFIG_VERSION = 1
#: What `bucket_bytes="auto"` comes to on the host.
DEFAULT_BUCKET_BYTES = 16 << 20
#: `min_bytes="auto"` never comes to more than this.
SMALL_BYTES = 65536


@dataclasses.dataclass(frozen=True)
class Options:
    ef: str | bool  # "vanilla", "corrected" or False
    momentum: float
    weight_decay: float
    adam_correction: bool
    warmup_steps: int
    local_steps: int  # 0 exchanges the gradients of every step
    outer_lr: float
    outer_momentum: float
    min_bytes: int | str  # a number or "auto"
    exclude: tuple[str, ...]
    wire_dtype: str
    exchange: str
    hierarchical: bool | int | str  # True, False, "auto" or the ranks in a fast group
    bucket_bytes: int
    seed: int
    threads: int | None
    loss_scale: Any
    #: Whether `bucket_bytes` was "auto", so that a device may join buckets. It is no option.
    joins_buckets: bool

    @property
    def mu(self) -> float:
        """The Nesterov momentum ahead of the codec, whether of gradients or of weights' changes."""
        return self.momentum or self.outer_momentum

    def current_scale(self) -> float:
        source = self.loss_scale
        return 1.0 if source is None else float(getattr(source, "get_scale", source)())

    def config(self) -> dict[str, Any]:
        """All but `loss_scale`, which is a live object, in JSON's types."""
        values = {name: getattr(self, name) for name in NAMES if name != "loss_scale"}
        bucket_bytes = "auto" if self.joins_buckets else self.bucket_bytes
        return {**values, "exclude": list(self.exclude), "bucket_bytes": bucket_bytes}


NAMES = tuple(field.name for field in dataclasses.fields(Options) if field.name != "joins_buckets")


def from_stored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config may be older than some options, and may hold one that has no job now."""
    kept = {name: value for name, value in stored.items() if name != "drop_spikes"}
    return {"hierarchical": False, "adam_correction": False, **kept}


def resolve(codec: Codec, given: Mapping[str, Any]) -> Options:
    """Check what a user gave. None stands for an option's default."""
    for name in given:
        if name not in NAMES:
            hint = validation.nearest(name, [*NAMES, *option_names(type(codec))])
            raise TypeError(f"{codec.name} has no option {name!r}; {hint}")

    def get(name: str, default: Any) -> Any:
        return default if given.get(name) is None else given[name]

    def own(name: str, default: int | None) -> Any:
        """A seed or thread count that a user's codec has chosen for itself."""
        chosen = name in option_names(type(codec)) or codec.feeds_back is None
        value = getattr(codec, name)
        return value if chosen and isinstance(value, numbers.Integral) else default

    kinds = True, False, "vanilla", "corrected"
    ef: Any = validation.choice("ef", get("ef", codec.biased), kinds)
    correction = get("adam_correction", True)
    correction = correction == "blockwise" or correction  # Stored configs may have that for True.
    threads, loss_scale = get("threads", own("threads", None)), given.get("loss_scale")
    if not (loss_scale is None or callable(getattr(loss_scale, "get_scale", loss_scale))):
        raise TypeError(f"loss_scale must be a GradScaler or a callable, not {loss_scale!r}")
    bucket_bytes = _bytes("bucket_bytes", get("bucket_bytes", "auto"), 1)
    if bucket_bytes and bucket_bytes < 4 * BLOCK:
        warnings.warn(
            f"bucket_bytes={bucket_bytes} is in bytes, so every {BLOCK} values will be a message "
            "of their own, which is very slow. For megabytes, write "
            f"bucket_bytes={bucket_bytes} * 2**20.",
            stacklevel=4,
        )
    min_bytes = _bytes("min_bytes", get("min_bytes", codec.default_min_bytes), 0)
    options = Options(
        ef="vanilla" if ef is True else ef,
        momentum=validation.number("momentum", get("momentum", 0), below=1),
        weight_decay=validation.number("weight_decay", get("weight_decay", 0)),
        adam_correction=validation.choice("adam_correction", correction, (True, False)),
        warmup_steps=validation.integer("warmup_steps", get("warmup_steps", 0)),
        local_steps=validation.integer("local_steps", get("local_steps", 0)),
        outer_lr=validation.number("outer_lr", get("outer_lr", 1)),
        outer_momentum=validation.number("outer_momentum", get("outer_momentum", 0), below=1),
        min_bytes="auto" if min_bytes is None else min_bytes,
        exclude=_patterns(get("exclude", ())),
        wire_dtype=validation.choice(
            f"wire_dtype of {codec.name}", get("wire_dtype", codec.wire_dtype), codec.wire_dtypes
        ),
        exchange=validation.choice(
            f"exchange of {codec.name}",
            get("exchange", codec.traits.default_exchange),
            ("auto", "fewest_bytes", *exchanges_of(codec)),
        ),
        hierarchical=_hierarchy(get("hierarchical", "auto")),
        bucket_bytes=bucket_bytes or DEFAULT_BUCKET_BYTES,
        seed=validation.integer("seed", get("seed", own("seed", 0))),
        threads=None if threads is None else validation.integer("threads", threads, 1, 4097),
        loss_scale=loss_scale,
        joins_buckets=bucket_bytes is None,
    )
    _check_local_steps(codec, options)
    return options


def _check_local_steps(codec: Codec, options: Options) -> None:
    if not options.local_steps:
        if options.outer_momentum or options.outer_lr != 1:
            raise ValueError("outer_lr and outer_momentum go with local_steps; set that too")
        return
    if not options.outer_lr:
        raise ValueError("outer_lr must be above 0, or every meeting would undo the local steps")
    of_gradients = {
        "momentum": (options.momentum, "Give it to the optimizer, or set outer_momentum"),
        "weight_decay": (options.weight_decay, "Give it to the optimizer"),
        "ef='corrected'": (options.ef == "corrected", "Use ef=True"),
        "scaling=False": (isinstance(codec, OneBitCodec) and not codec.scaling, "Leave it out"),
    }
    for name, (given, fix) in of_gradients.items():
        if given:
            raise ValueError(
                f"{name} is for gradients, and local_steps sends the weights' change. {fix}."
            )


def check_own_options(codec: Codec) -> None:
    """Warn of a codec's option that a config could not tell from a shared one."""
    for name in option_names(type(codec)):
        if name in {*NAMES, "version", "compressor"} - {"seed", "threads", "wire_dtype"}:
            warnings.warn(
                f"{codec.name}'s option {name!r} has the name of a shared option, so configs and "
                "checkpoints will not hold it. Give it another name.",
                stacklevel=3,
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


def _bytes(name: str, value: Any, least: int) -> int | None:
    """None stands for "auto"."""
    if isinstance(value, str) and value.strip().lower() == "auto":
        return None
    return validation.integer(name, value, least)


def _hierarchy(typed: Any) -> bool | int | str:
    """It often comes from a command line or the environment, so text is read too."""
    value = typed
    if isinstance(typed, str):
        text = typed.strip().lower()
        words = {**validation.SWITCHES, "none": 0}
        value = int(text) if text.isdecimal() else words.get(text, text)
    # 1 is refused, since it may mean True, or groups of one rank and so the opposite.
    if isinstance(value, (bool, np.bool_)) or (isinstance(value, numbers.Real) and not value):
        return bool(value)
    if isinstance(value, numbers.Real) and not value <= 1 and value % 1 == 0:
        return validation.integer("hierarchical", value)
    if isinstance(value, str) and value == "auto":
        return value
    raise ValueError(
        "hierarchical must be 'auto', True, False or the ranks in a fast group, from 2 on, "
        f"not {typed!r}"
    )


def _patterns(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):  # Commas separate patterns, except within brackets.
        value = [part.strip() for part in re.split(r",(?![^\[]*\])", value) if part.strip()]
    patterns = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must be name patterns such as ['*embed*'], not {value!r}")
    return patterns
