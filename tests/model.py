"""The maths of a step in plain NumPy, with no buckets, transports or core."""

import fnmatch
import zlib

import numpy as np

from hvd_compress import Context, from_config
from hvd_compress.kernels.formats import scaled_sides, split_mix


class Model:
    """All ranks of one compressor. Its tensors must not be split, unless the codec has blocks."""

    def __init__(self, config, ranks):
        compression = from_config(config)
        self.codec, self.options, self.ranks = compression.codec, compression.get_config(), ranks
        self.steps, self.rate, self.kept = 0, None, {}
        wanted, allowed = self.options["exchange"], self.codec.exchanges
        many = ranks > {"auto": 4, "fewest_bytes": 2}.get(wanted, ranks)
        self.sharded = wanted == "sharded" or (many and "allreduce" not in allowed)
        stages, rate = self.codec.traits.noise_inflation, self.codec.traits.feedback_rate
        fed = [s + (s - 1) / (2 / (rate * stages[0]) - 1) for s in stages]
        self._floor = np.float32(np.prod(fed[: 1 + self.sharded]) / 16)

    def step(self, gradients, weights=None, rate=1.0):
        """The means by name, from each rank's gradients by name."""
        corrected = self.options["ef"] == "corrected" and self.rate
        carry = np.float32(self.rate / rate if corrected else 1)
        means = {}
        for name in gradients[0]:
            own = [self._ahead((name, r), g[name].ravel()) for r, g in enumerate(gradients)]
            shape = gradients[0][name].shape
            if exact := self._is_exact(name, own[0]):
                mean = np.mean(own, 0)
            else:
                places = [Context(name, 0, shape, self.steps, r) for r in range(self.ranks)]
                mean = np.mean([self._send(x, ctx, carry) for x, ctx in zip(own, places)], 0)
                if self.sharded:
                    mean = self._send(mean, Context(name, 0, shape, self.steps, 0, 1), carry)
            if decay := self.options["weight_decay"]:
                mean = mean + self._ahead((name, "decay"), decay * weights[name].ravel())
            means[name] = mean.reshape(shape)
            if not exact and getattr(self.codec, "rotate", self.codec.name == "sketch"):
                self._learn(name, means[name])
        self.steps, self.rate = self.steps + 1, rate
        return means

    def _is_exact(self, name, x):
        return (
            self.steps < self.options["warmup_steps"]
            or x.nbytes < self.options["min_bytes"]
            or any(fnmatch.fnmatchcase(name, pattern) for pattern in self.options["exclude"])
        )

    def _ahead(self, key, g):
        mu = np.float32(self.options["momentum"])
        self.kept[key] = mu * self.kept.get(key, np.float32(0)) + g
        return g + mu * self.kept[key]

    def _factors(self, name, shape):
        if (name, "columns") not in self.kept:
            return 1, 1
        (width, _), ones = scaled_sides(shape), np.ones
        rows = self.kept.get((name, "rows"), ones(np.prod(shape) // width, np.float32))
        sides = [
            np.sqrt((v + self._floor) / (1 + self._floor))
            for v in (rows, self.kept[name, "columns"])
        ]
        return np.outer(*sides).ravel(), np.outer(*(1 / side for side in sides)).ravel()

    def _learn(self, name, mean):
        """From every step, as the core does in the first 16."""
        width, height = scaled_sides(mean.shape)
        first = split_mix(zlib.crc32(name.encode()), 2 * self.steps) >> 1
        for side in ["columns"] * bool(width) + ["rows"] * bool(height):
            lines = mean.reshape(-1, width) if side == "rows" else mean.reshape(-1, width).T
            count = min(length := lines.shape[1], 64)
            apart = count if side == "rows" else length
            sums = (
                lines[:, [(first + k * apart // count) % length for k in range(count)]] ** 2
            ).sum(1)
            known = self.kept.setdefault((name, side), np.ones(len(lines), np.float32))
            sums = np.minimum(sums * (known.sum() / sums.sum()), 2 * (known + self._floor))
            known += count / (count + 128) * (sums * (known.sum() / sums.sum()) - known)

    def _send(self, g, ctx, carry):
        key = ctx.key, ctx.rank, ctx.stage
        residual = carry * self.kept.get(key, np.float32(0))
        release = np.float32(0.25 if self.codec.name == "onebit" and self.codec.rotate else 1)
        if self.codec.name == "sketch":  # Its second stage scales what it is offered by `kept`.
            kept = (self.codec.payload_size(512) - 2) / 64
            release = np.float32(0.25 if ctx.stage else 0.25 * kept)
        scales, inverses = self._factors(ctx.key, ctx.shape)
        payload = self.codec.encode((g + release * residual) * inverses, ctx=ctx)
        sent = self.codec.decode(payload, g.size, ctx=ctx) * scales
        if self.options["ef"]:
            self.kept[key] = g + residual - sent
        return sent


def draw_case(seed):
    """Random shapes by name, and a random config that `Model` can follow."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shapes = {
        f"w{index}": tuple(map(int, rng.integers(1, pick(4, 70), size=rng.integers(3))))
        for index in range(rng.integers(1, 7))
    }
    shapes["large"] = (int(rng.integers(30, 90)), 77)
    blocks = {"exchange": pick("gather", "sharded"), "bucket_bytes": pick(4096, 10_000, 1 << 20)}
    config = pick(
        {"compressor": "onebit", **blocks},
        {"compressor": "onebit", "rotate": False, **blocks},
        {"compressor": "quantize", "bits": pick(2, 4), "rotate": True, **blocks},
        # A mean of plain integers can lie half-way between two, and then rounding decides.
        {"compressor": "quantize", **blocks, "exchange": "gather"},
        {"compressor": "dithering", **blocks, "exchange": "gather"},
        {"compressor": "topk", "k": pick(0.1, 3), "exchange": "gather"},
        {"compressor": "randomk", "k": 0.2},
        {"compressor": "bf16", **blocks, "exchange": "gather"},
    )
    config.update(
        ef=pick(False, True, True, "corrected"),
        momentum=pick(0, 0, 0.5),
        weight_decay=pick(0, 0, 0.125),
        warmup_steps=pick(0, 0, 2),
        min_bytes=pick(0, 1000),
        exclude=pick([], ["w1"], ["w[02]"]),
        seed=int(rng.integers(100)),
    )
    return shapes, config


def draw_gradients(shapes, ranks, *seed):
    """Each rank's gradients by name, with some unused, but none by all ranks."""
    rng = np.random.default_rng(seed)
    return [
        {
            name: None
            if name != "large" and index % ranks != rank and rng.random() < 0.3
            else np.asarray(rng.standard_normal(shape, np.float32))
            for index, (name, shape) in enumerate(shapes.items())
        }
        for rank in range(ranks)
    ]


def filled(gradients, shapes):
    return [
        {name: np.zeros(shapes[name], np.float32) if g is None else g for name, g in own.items()}
        for own in gradients
    ]


def pending(state_dict, name):
    """One rank's share of the mean that is still to be sent."""
    state = state_dict["tensors"][name]
    share = np.zeros(int(np.prod(state["shape"])))
    hosts, widest, _ = state.get("levels", (state["ranks"], 1, 0))
    for key, array in state["arrays"].items():
        if key == "residual":
            share += array / state["ranks"]
        elif key.startswith("shard@"):
            share[int(key[6:]) :][: len(array)] += array * (hosts * widest / state["ranks"])
        elif key.startswith("part@"):
            share[int(key[5:]) :][: len(array)] += array * (widest / state["ranks"])
    share = share * state["unit"] + state["arrays"].get("postponed", 0) / max(state["ranks"], 1)
    return share.reshape(state["shape"])
