"""Random signals, errors and saves within the steps of a loop, for any front end, and their audit.

Dense training could have saved its weights at any of these points, and would have gone on as if
nothing had happened. So each piece of state must be that of the weights at the time.
"""

import contextlib
import signal
import warnings

import numpy as np

import hvd_compress as hc
from tests.habits import CODECS, SHAPES
from tests.support import assert_same_bits, make, normal

POINTS, STEPS = ("before", "within", "between", "after"), 8


class FaultError(Exception):
    """The loop's own error, which it recovers from."""


class Preemptions:
    """`start(compression, weights)` makes a job. Its `step(batch, reach)` calls `reach(point)`.

    A job with `retries` makes a backward pass again that an error has cut short.
    """

    def __init__(self, seed, rank, size, start, folder):
        self._seed, self._rank, self._size, self._start = seed, rank, size, start
        self._folder, self._rng = folder, np.random.default_rng([seed, 3])
        name = CODECS[seed % len(CODECS)]
        options = {"bucket_bytes": 4096, "momentum": float(self._rng.choice([0, 0.5]))}
        self._make = lambda: make(name, **options)

    def run(self):
        first = {name: normal(shape, i) for i, (name, shape) in enumerate(SHAPES.items())}
        calm, states, weights = self._start(compression := self._make(), first), [], [first]
        for step in range(STEPS):
            calm.step(self._batch(step), lambda point: None)
            states.append(compression.state_dict())
            weights.append(calm.weights())
        job, saved = self._start(compression := self._make(), first), []
        for step in range(STEPS):
            saved += self._disturbed_step(job, compression, step, [None, *states])
        self._assert_same(job.weights(), weights[-1])
        for step in saved[-1:]:
            self._assert_same(self._resume(step, weights[step]), weights[-1])
            self._assert_refused(step, {**weights[step], "second": first["second"]})

    def _disturbed_step(self, job, compression, step, states):
        """The step of the checkpoint that it has saved, if any."""
        rng, read = self._rng, []
        kind = "save" if step == 3 else rng.choice(["signal", "signal", "error", "save"])
        point = rng.choice([p for p in POINTS if (kind, p) != ("save", "within")])
        kind = "signal" if kind == "error" and not (job.retries and point == "within") else kind
        chosen = rng.random(self._size)[self._rank] < 0.6 or kind == "save"
        due, done = [point] * bool(chosen), step + (point == "after")

        def reach(here):
            if here in due:
                due.clear()
                if kind == "save":
                    hc.save(compression, self._folder / str(done))
                signal.raise_signal(signal.SIGUSR1)
                if kind == "error":
                    raise FaultError

        with _handler(lambda: read.append(compression.state_dict())):
            job.step(self._batch(step), reach)
        assert len(read) == chosen - len(due)
        for state in read:
            story = f"after {kind} {point} step {step} of {compression}"
            for key, got in state["tensors"].items():
                assert got["step"] == done, story
                wanted = states[done]["tensors"][key] if done else {"arrays": {}}
                assert got.get("mark") == wanted.get("mark"), story
                for name, array in got["arrays"].items():
                    fresh = name == "squares"  # These start at 1, and all others at 0.
                    np.testing.assert_array_equal(array, wanted["arrays"].get(name, fresh), story)
        return [done] * int(kind == "save" and done < STEPS)

    def _resume(self, step, weights):
        job = self._start(compression := self._make(), weights)
        hc.load(compression, self._folder / str(step))
        for later in range(step, STEPS):
            job.step(self._batch(later), lambda point: None)
        return job.weights()

    def _assert_refused(self, step, weights):
        """One weight is not that of the checkpoint, so it must get none of its state."""
        job = self._start(compression := self._make(), weights)
        hc.load(compression, self._folder / str(step))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            # These move no weight. Rows with no gradient at all would get no residual either.
            faint = {name: np.full(s, 1e-36, np.float32) for name, s in SHAPES.items()}
            job.step(faint, lambda _: None)
        after = job.weights()
        assert_same_bits(after["second"], weights["second"])
        assert (after["first"] != weights["first"]).any()
        if self._rank == 0 and compression.stats().tensors["second"].ratio > 2:
            assert any("saved with other weights" in str(w.message) for w in seen)

    def _batch(self, step):
        shapes = enumerate(SHAPES.items())
        return {name: normal(shape, self._seed, step, self._rank, i) for i, (name, shape) in shapes}

    def _assert_same(self, got, wanted):
        for name in SHAPES:
            assert_same_bits(got[name], wanted[name])


@contextlib.contextmanager
def _handler(work):
    before = signal.signal(signal.SIGUSR1, lambda *_: work())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)
