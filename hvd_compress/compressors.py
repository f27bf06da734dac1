"""The objects that users pass as `compression`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn

from . import codecs, seams
from .codecs import AutoCodec, Codec, configured, options_of
from .config import registry, specs
from .config.options import CONFIG_VERSION, check_own_options, from_stored, resolve
from .exchange import Runtime, Undecided
from .kernels import Native
from .state import STATE_VERSION, WHOLE, TensorState, read_snapshot
from .stats import Stats

# Pickles of format 1 name this as the home of `AutoCodec`.
sys.modules[f"{__package__}.exchange.tuner"] = codecs.auto


class Compressor:
    """A codec with feedback, buckets and an exchange. docs/api.md lists the shared options.

    Use it directly for a codec of your own: `Compressor(MyCodec(), ef=True)`.
    """

    def __init__(self, codec: Codec, **options: Any) -> None:
        if not isinstance(codec, Codec) or not codec.name:
            raise TypeError(f"expected an instance of a Codec subclass with a name, not {codec!r}")
        resolved = resolve(codec, options)
        check_own_options(codec)
        feeds_back = bool(resolved.ef)
        codec = configured(codec, resolved.seed, resolved.threads, resolved.wire_dtype, feeds_back)
        Native()  # A wrong HVD_COMPRESS_ISA fails here, not in the first step.
        config = {"version": CONFIG_VERSION, "compressor": codec.name, **options_of(codec)}
        self._runtime = Runtime(codec, resolved, {**config, **resolved.config()})
        self._undecided = Undecided()
        seams.install()

    @property
    def codec(self) -> Codec:
        """Encodes and decodes NumPy arrays, with no Horovod."""
        return self._runtime.codec

    def stats(self, since: Stats | None = None) -> Stats:
        """Bytes, times and errors on this rank so far, or `since` an earlier reading."""
        if not (since is None or isinstance(since, Stats)):
            raise TypeError(f"since must be what an earlier stats() gave, not {since!r}")
        return self._runtime.ledger.report(since)

    def meet(self) -> None:
        """Under `local_steps`, give all hosts the same weights now. Call it on all ranks.

        It sends no weights if none have changed since they last met, or without `local_steps`.
        """
        for _, steps in sorted(self._runtime.meetings.items()):
            steps.meet()

    def get_config(self) -> dict[str, Any]:
        """Every option but `loss_scale`, resolved, in JSON's types. `from_config` reads it."""
        return copy.deepcopy(dict(self._runtime.config))

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, in plain Python types and NumPy arrays."""
        from .checkpoint import dcp

        return self._state() if (boxed := dcp.answer(self)) is None else boxed

    def _state(self, marked: bool = True) -> dict[str, Any]:
        state = self._runtime.store.snapshot(self._whole_states(marked))
        return {"version": STATE_VERSION, "config": self.get_config(), **state}

    def _whole_states(self, marked: bool = True) -> dict[str, TensorState]:
        self._undecided.conclude(patient=True)
        return self._runtime.whole_states(marked)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back this rank's own state. If it does not fit, raise and change nothing."""
        from .checkpoint import dcp

        if isinstance(state, Mapping) and dcp.take(self, state):
            return
        try:
            self._check_stored(state["version"], state["config"], state["decisions"])
            tensors, decisions = read_snapshot(state), dict(state["decisions"])
            shard, shards = state.get("shard", WHOLE)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"this is not a compressor's state_dict: {error!r}") from error
        store = self._runtime.store
        if store.model_names:
            store.check_shard((shard, shards))
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        keys = store.check(shapes, state["version"])
        store.shard = shard, shards
        self._runtime.replace({keys[key]: state for key, state in tensors.items()}, decisions)

    @staticmethod
    def compress(tensor: object) -> NoReturn:
        """Horovod sums whatever this returns, and packed bytes cannot be summed."""
        raise TypeError(
            "this compressor works through hvd.DistributedOptimizer and DistributedGradientTape, "
            "which know each tensor's name. For hvd.allreduce and the like, leave `compression` "
            "out or pass hvd.Compression.fp16."
        )

    @staticmethod
    def decompress(tensor: object, ctx: object) -> NoReturn:
        Compressor.compress(tensor)

    def _check_stored(
        self, version: int, config: Mapping[str, object], decisions: Mapping[str, Any]
    ) -> None:
        """Refuse state that means something else under this compressor."""
        if version not in range(1, STATE_VERSION + 1):
            raise ValueError(
                f"the state has format {version!r} and this release reads formats up to "
                f"{STATE_VERSION}; upgrade hvd_compress"
            )
        for name in ("compressor", *options_of(self.codec), "ef", "momentum"):
            theirs, ours = config.get(name), self._runtime.config[name]
            if theirs != ours:
                raise ValueError(
                    f"the state was saved with {name}={theirs!r}, but this compressor has "
                    f"{name}={ours!r}. Use the same setting, or start without the state."
                )
        if bool(config.get("local_steps")) != bool(self._runtime.options.local_steps):
            raise ValueError(
                "the state was saved with local_steps={}, but this compressor has local_steps={}. "
                "Residuals of gradients and of the weights' change cannot stand in for each other, "
                "so start without the state.".format(
                    config.get("local_steps", 0), self._runtime.options.local_steps
                )
            )
        for decision in decisions.values():
            if isinstance(self.codec, AutoCodec):
                self.codec.check_decision(decision)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles hold the options and the state, and belong to no optimizer."""
        options = {**self._runtime.options.config(), "loss_scale": self._runtime.options.loss_scale}
        return _rebuild, (type(self), self.codec, options, self._state())

    def __repr__(self) -> str:
        codec = self.codec
        defaults = {**resolve(codec, {}).config(), "wire_dtype": type(codec).wire_dtype}
        changed = {k: v for k, v in self._runtime.options.config().items() if v != defaults[k]}
        plain = type(self) is Compressor
        shown = {**({} if plain else options_of(codec)), **changed}
        arguments = [repr(codec)] * plain + [f"{name}={value!r}" for name, value in shown.items()]
        return f"{type(self).__name__}({', '.join(arguments)})"


def _make(kind: type[Compressor], codec: Codec, options: Mapping[str, Any]) -> Compressor:
    """A compressor of this class around a codec that is already made."""
    compressor = kind.__new__(kind)
    Compressor.__init__(compressor, codec, **options)
    return compressor


def _rebuild(
    kind: type[Compressor], codec: Codec, options: Mapping[str, Any], state: Mapping[str, Any]
) -> Compressor:
    compressor = _make(kind, codec, from_stored(options))
    compressor.load_state_dict(state)
    return compressor


def is_ours(compression: object) -> bool:
    """Whether a `compression` argument is one of ours, and not one of Horovod's."""
    if isinstance(compression, type) and issubclass(compression, Compressor):
        raise TypeError(f"compression must be an instance: write {compression.__name__}()")
    return isinstance(compression, Compressor) or hasattr(compression, "_for_group")


def require_compressor(compression: object) -> None:
    if not (is_ours(compression) and isinstance(compression, Compressor)):
        raise TypeError(f"compression must be a compressor such as OneBit(), not {compression!r}")


def compressor_of(compression: Any, group: Hashable) -> Compressor:
    """The compressor that a `compression` argument of ours stands for in this group of ranks."""
    return compression if isinstance(compression, Compressor) else compression._for_group(group)


class FP16(Compressor):
    """IEEE half precision on the wire, summed in float32."""

    def __init__(self, **options: Any) -> None:
        super().__init__(codecs.FP16Codec(), **options)


class BF16(Compressor):
    """bfloat16 on the wire, with the range of float32, summed in float32."""

    def __init__(self, **options: Any) -> None:
        super().__init__(codecs.BF16Codec(), **options)


class OneBit(Compressor):
    """A sign bit a value and a scale for each block of 512: 30 times fewer bytes.

    `rotate`, which is on unless `scaling` is off, turns each block by a random Hadamard transform
    and scales it without bias. `rotate=False` sends sign(p) times the block's mean |p|.
    """

    def __init__(self, scaling: bool = True, rotate: bool | None = None, **options: Any) -> None:
        super().__init__(codecs.OneBitCodec(scaling, rotate), **options)


class Sketch(Compressor):
    """Rotated 1-bit on a random share of each block: at least `ratio` times fewer bytes.

    `ratio` is from 40 to 400. Under Adam, `stats()` says how far to raise the learning rate.
    """

    def __init__(self, ratio: float = 100, **options: Any) -> None:
        super().__init__(codecs.SketchCodec(ratio), **options)


class Quantize(Compressor):
    """Integers of 2, 4 or 8 bits, with a step for each block of 512, rounded to nearest."""

    def __init__(self, bits: int = 4, rotate: bool = False, **options: Any) -> None:
        super().__init__(codecs.QuantizeCodec(bits, rotate), **options)


class Dithering(Compressor):
    """|p| / norm rounded at random to a level, so that the mean is right.

    Linear levels are i / levels. Natural ones are 0 and the top `levels` powers of two up to 1.
    """

    def __init__(
        self, levels: int = 7, partition: str = "linear", normalize: str = "max", **options: Any
    ) -> None:
        super().__init__(codecs.DitheringCodec(levels, partition, normalize), **options)


class TopK(Compressor):
    """The largest values and their positions. `k` is a fraction below 1, else a count a tensor."""

    def __init__(self, k: float, **options: Any) -> None:
        super().__init__(codecs.TopKCodec(k), **options)


class RandomK(Compressor):
    """Values at positions that all ranks draw alike. `k` is as for `TopK`."""

    def __init__(self, k: float, **options: Any) -> None:
        super().__init__(codecs.RandomKCodec(k), **options)


class PowerSGD(Compressor):
    """Two factors of `rank` columns for each matrix or, `batched`, for each bucket."""

    def __init__(
        self, rank: int = 4, warm_start: bool = True, batched: bool = False, **options: Any
    ) -> None:
        super().__init__(codecs.PowerSGDCodec(rank, warm_start, batched), **options)


class Auto(Compressor):
    """Times the first steps, then keeps the mildest codec that hides the exchange.

    It tries dense, 16-bit, 8-bit, 4-bit, 1-bit and `Sketch(100)`, as far as their relative error a
    step (0, 0.004, 0.01, 0.12, 0.8 and 2.2) is at most `max_error`.
    """

    def __init__(self, max_error: float = 1.0, **options: Any) -> None:
        super().__init__(AutoCodec(max_error), **options)


_BUILT_IN = {kind.__name__.lower(): kind for kind in Compressor.__subclasses__()}


def from_config(config: Mapping[str, Any]) -> Compressor:
    """The compressor that `get_config` described, or that BytePS's keys ask for.

    Keys and words may have any letter case, and numbers and booleans may be text.
    """
    codec, options = registry.read(config)
    return _make(_BUILT_IN.get(codec.name, Compressor), codec, options)


def named(compression: Compressor | Mapping[str, Any] | str) -> Compressor:
    """A compressor as it is, or from its config, or from text such as "sketch,ratio=100"."""
    if isinstance(compression, Compressor):
        return compression
    return from_config(specs.read(compression) if isinstance(compression, str) else compression)
