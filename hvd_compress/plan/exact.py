"""Which tensors the options keep from the codec. Their dtypes play no part."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Sequence

from ..codecs import AutoCodec, Codec, Context
from ..config.options import SMALL_BYTES, Options
from ..state import TensorSpec

# Under min_bytes="auto", small tensors may add this share to the payload, or else so many bytes.
_SHARE, _FREE_BYTES = 1 / 8, 512
# A model of up to this many bytes is not worth coding: they take 0.7 ms at 100 Mbit/s.
_TINY_MODEL_BYTES = 8192


def exact_reasons(specs: Sequence[TensorSpec], options: Options, codec: Codec) -> list[str | None]:
    """For each tensor, why it is sent exactly, or None if it is coded."""
    excluded = [_why_excluded(spec, options.exclude) for spec in specs]
    least = options.min_bytes
    if isinstance(least, str):
        least = _affordable([spec for spec, out in zip(specs, excluded) if not out], codec)
    return [
        out or ("small" if 4 * _size(spec) < least else None) for spec, out in zip(specs, excluded)
    ]


def _why_excluded(spec: TensorSpec, patterns: Sequence[str]) -> str | None:
    names = spec.key, spec.alias or spec.key
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names):
        return "excluded"
    return "not split" if spec.copied else None


def _size(spec: TensorSpec) -> int:
    return spec.whole_size or spec.size


def _affordable(specs: Sequence[TensorSpec], codec: Codec) -> int:
    """The largest `min_bytes` whose exact tensors cost little. Equal tensors are treated alike."""
    if 4 * sum(map(_size, specs)) <= _TINY_MODEL_BYTES:
        return SMALL_BYTES
    if isinstance(codec, AutoCodec):  # The choice must not change with the codec on trial.
        *_, codec = codec.candidates().values()
    extra: dict[int, float] = collections.defaultdict(float)
    payload = 0.0
    for spec in specs:
        if spec.size:  # A shard stands for its whole weight.
            coded = codec.payload_size(spec.size, Context(spec.key, 0, spec.shape))
            coded_whole = coded * _size(spec) / spec.size
            payload += coded_whole
            extra[4 * _size(spec)] += 4 * _size(spec) - coded_whole
    left = max(_SHARE * payload, _FREE_BYTES)
    for size in sorted(size for size in extra if size < SMALL_BYTES):
        if (left := left - extra[size]) < 0:
            return size
    return SMALL_BYTES
