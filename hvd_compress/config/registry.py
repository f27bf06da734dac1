"""Codecs by name, and the reading of our configs and of BytePS's `compression_params`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ..codecs import BUILT_IN, Codec, option_names
from . import options, validation

C = TypeVar("C", bound="type[Codec]")

REGISTRY: dict[str, type[Codec]] = {codec.name: codec for codec in BUILT_IN}
_BUILT_IN = frozenset(REGISTRY)
_WORDS = {
    **validation.SWITCHES,
    **dict.fromkeys(("none", "null", ""), None),
    **{"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"},
}
_FLAGS = ("scaling", "rotate", "warm_start", "batched", "fp16", "adam_correction")
_SWITCHES = (*_FLAGS, "ef", "hierarchical")
_NESTEROV_MU = 0.9
# BytePS's scripts give all of these keys to each of its compressors, which ignores the others'.
_BYTEPS_COMPRESSORS = ("onebit", "topk", "randomk", "dithering", "none", "fp16")
_BYTEPS_KEYS = ("scaling", "k", "partition", "normalize")


def register(codec: C) -> C:
    """A class decorator that lets `from_config`, and so saved Keras models, find your codec."""
    if not (isinstance(codec, type) and issubclass(codec, Codec) and codec.name):
        raise TypeError(f"register takes a subclass of Codec that has a name, not {codec!r}")
    name = _plain(codec.name)
    if name in REGISTRY and (name in _BUILT_IN or REGISTRY[name].__name__ != codec.__name__):
        raise ValueError(f"the name {codec.name!r} is taken; give the codec another")
    REGISTRY[name] = codec
    return codec


def read(config: Mapping[str, Any]) -> tuple[Codec, dict[str, Any]]:
    """The codec that a config names, and its shared options."""
    if not isinstance(config, Mapping):
        raise TypeError(f"a config is a mapping such as {{'compressor': 'onebit'}}, not {config!r}")
    given: dict[str, Any] = {}
    for typed, value in config.items():
        key = re.sub(r"[-\s]", "_", str(typed).strip().lower())
        if key in given:
            raise ValueError(f"the config gives {key!r} twice")
        given[key] = value
    if (version := _read("version", given.pop("version", None))) is not None:
        given = options.from_stored(given)  # It was stored, and not typed.
        if version != options.CONFIG_VERSION:
            raise ValueError(f"the config has version {version!r}; upgrade hvd_compress to read it")
    name = _codec_name(given)
    codec = REGISTRY[name]
    own = {option.lower(): option for option in option_names(codec)}
    known = [*own, *options.NAMES, "compressor", "fp16", "momentum_mu"]
    if name == "dithering" and "k" in given and _read("levels", given.get("levels")) is None:
        given["levels"] = given.pop("k")
    if name in _BYTEPS_COMPRESSORS:
        given = {k: value for k, value in given.items() if k in own or k not in _BYTEPS_KEYS}
    for key in given:
        if key not in known:
            raise ValueError(f"{name} has no key {key!r}; {validation.nearest(key, known)}")
    # The options of a user's codec are the user's to interpret.
    given = {
        key: value if key in own and name not in _BUILT_IN else _read(key, value)
        for key, value in given.items()
    }
    _translate_byteps(codec, given)
    arguments = {option: given.pop(key) for key, option in own.items() if key in given}
    if name in _BUILT_IN:  # A key that is left empty takes its default.
        arguments = {option: value for option, value in arguments.items() if value is not None}
    for option, parameter in inspect.signature(codec).parameters.items():
        required = option in own.values() and parameter.default is parameter.empty
        if required and option not in arguments:
            raise ValueError(f"{name} needs the key {option!r}")
    return codec(**arguments), given


def _plain(name: object) -> str:
    return re.sub(r"[-_\s]", "", str(name).lower())


def _codec_name(given: dict[str, Any]) -> str:
    if "compressor" not in given and "fp16" not in given:
        hint = f"; found {', '.join(map(repr, given))}" if given else ""
        raise ValueError(f"the config needs the key 'compressor', such as 'onebit'{hint}")
    typed = given.pop("compressor", None)
    name = _plain(typed).replace("1bit", "onebit") or "none"
    if name not in REGISTRY:
        raise ValueError(f"there is no compressor {typed!r}; {validation.nearest(name, REGISTRY)}")
    return "fp16" if name == "none" and _read("fp16", given.get("fp16")) else name


def _read(key: str, value: Any) -> Any:
    """What a person meant by a value."""
    if key == "exclude":  # Names are case-sensitive.
        return value
    if isinstance(value, str):
        text = value.strip().lower()
        value = _WORDS.get(text, text)
        if re.fullmatch(r"[+-]?\d{1,300}", text):
            value = int(text)
        elif match := re.fullmatch(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)( ?%)?", text):
            value = float(match[1]) / (100 if match[2] else 1)
            if match[2] and value >= 1:
                raise ValueError(f"{key} must be below 100%, not {text!r}")
        elif (text == "none" and key in _SWITCHES) or (text == "" and key == "ef"):
            value = False
    return bool(value) if key in _FLAGS and value in (0, 1) else value


def _translate_byteps(codec: type[Codec], given: dict[str, Any]) -> None:
    mu = given.pop("momentum_mu", None)
    if given.get("momentum") == "nesterov":
        given["momentum"] = _NESTEROV_MU if mu is None else mu
    elif mu is not None:
        raise ValueError("momentum_mu goes with momentum='nesterov'; or give momentum a number")
    half = given.pop("fp16", None)
    # The other codecs already send fewer than 16 bits a value.
    if half is not None and validation.flag("fp16", half) and "float16" in codec.wire_dtypes:
        given["wire_dtype"] = given.get("wire_dtype") or "float16"
