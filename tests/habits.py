"""Random untidy training loops under lossy codecs, for any front end, and their audit.

The gradients do not depend on the weights, and the optimizer is plain SGD. So at any time, what
dense training would have applied must equal what was applied plus what is still pending.
"""

import numpy as np

from tests.model import pending
from tests.support import make, normal

SHAPES = {"first": (40, 50), "second": (1300,), "third": (30, 70)}
RATE, STEPS, CLIP = 0.125, 12, 200.0
CODECS = ("onebit", "sketch", "quantize-2", "topk", "randomk", "powersgd")
#: How many times larger than usual the last rank's gradient is. Only a burst is clipped.
GAINS = {"skip": 1000, "skip and step": 1000, "burst": 1000, "rare": 30, "overflow": np.inf}
UNAPPLIED = ("skip", "skip and step", "overflow")
# A short way back counts as a restore only after a spike.
_SEQUENCES = {"burst": ["burst", "burst", "after a burst"], "restore": ["rare", "restore", "plain"]}
_USUAL_NORM = sum(np.prod(shape) for shape in SHAPES.values()) ** 0.5


class Script:
    """One loop. `gather` takes a value from each rank. With `may_sum`, it may sum by itself."""

    def __init__(self, seed, habits, rank, size, gather, may_sum=False):
        self.seed, self.rank, self._size, self._gather = seed, rank, size, gather
        self.rng = rng = np.random.default_rng([seed, 2])
        options = {"bucket_bytes": int(rng.choice([4096, 1 << 20]))}
        name = CODECS[seed % len(CODECS)]
        if name not in ("randomk", "powersgd"):
            options["exchange"] = str(rng.choice(["gather", "sharded"]))
        self.compression = make(name, **options)
        #: How many batches of each step the loop sums in a buffer of its own.
        self.passes = 3 if may_sum and rng.random() < 0.25 else 1
        habits = [h for h in habits if self.passes == 1 or h in ("plain", "burst", "restore")]
        self.kinds = ["plain", "plain"]
        for kind in map(str, rng.choice(habits, STEPS)):
            self.kinds += _SEQUENCES.get(kind, [kind])
        self.kinds.append("plain")
        self._owed = dict.fromkeys(SHAPES, 0.0)

    def batch(self, step, part=0, rank=None):
        """A rank's gradients by name."""
        rank, kind = self.rank if rank is None else rank, self.kinds[step]
        batch = {
            n: normal(s, self.seed, step, part, rank, i) for i, (n, s) in enumerate(SHAPES.items())
        }
        if rank == self._size - 1:
            batch = {name: g * np.float32(GAINS.get(kind, 1)) for name, g in batch.items()}
        return {name: g for name, g in batch.items() if (kind, name) != ("unused", "third")}

    def restored(self):
        self._owed = dict.fromkeys(SHAPES, 0.0)

    def note(self, step, before, after, factor=1.0):
        """Take the weights around a step, and what the loop has multiplied the means by."""
        kind = self.kinds[step]
        batches = [self.batch(step, p, r) for p in range(self.passes) for r in range(self._size)]
        for name in SHAPES:
            applied = (np.float64(before[name]) - after[name]) / RATE / factor
            left_out = name == "third" and kind in ("unused", "drop one")
            if kind in UNAPPLIED or left_out:
                assert not applied.any(), self._story(step, name)
            else:
                self._owed[name] += sum(batch[name] for batch in batches) / self._size - applied
        if kind == "after a burst":  # What the clip has taken is written off.
            left = self._pending()
            size = np.sqrt(sum(np.square(each).sum() for each in left.values()))
            assert size < 40 * self.passes * _USUAL_NORM, self._story(step, "a burst")
            self._owed = left
        elif self.passes > 1 and not step:  # Only this update has shown that the loop sums.
            self._owed = self._pending()
        elif kind == "plain" and (step % 3 == 2 or step == len(self.kinds) - 1):
            for name, left in self._pending().items():
                story = self._story(step, name)
                np.testing.assert_allclose(left, self._owed[name], atol=0.02, err_msg=story)
            assert abs(self._owed["first"]).max() > 0.2

    def _pending(self):
        state = self.compression.state_dict()
        keys = {name: next(key for key in state["tensors"] if name in key) for name in SHAPES}
        own = {name: pending(state, key) for name, key in keys.items()}
        shard, shards = state.get("shard", (0, 1))
        everyone = self._gather((shard, own))
        return {
            name: np.concatenate(
                [sum(held[name] for at, held in everyone if at == n) for n in range(shards)]
            )
            for name in SHAPES
        }

    def _story(self, step, subject):
        return f"{subject} after {self.kinds[: step + 1]} by {self.passes} of {self.compression}"
