"""The verdict, the link's probe, and the figures for loggers."""

import json
import math
import threading

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from benchmarks.verdict import fault
from hvd_compress.exchange import Exchange
from hvd_compress.kernels import Native
from hvd_compress.kernels.torch import TorchKernels
from hvd_compress.kernels.triton.results import Total
from hvd_compress.state import TensorSpec
from hvd_compress.stats import Link, ledger
from hvd_compress.stats.readout import to_floats
from hvd_compress.transport import link
from hvd_compress.transport.group import Group
from tests.support import make

from .job import Job

MB = 1 << 20


def trained(steps, **options):
    job = Job(lambda: make("onebit", **options), 2, {"w": (500, 500)})
    job.train(range(steps))
    return job, job.compressors[0]


def timed(speed, trip=0.0, sustained=True):
    """A link of these bytes a second, as a probe without noise finds it."""
    return Link(2, trip, 2 * MB, *[trip + 2 * MB / speed] * 2, sustained)


def judged(found, coding, waiting, backward=0.0, queued=False, aside=0.0):
    """Two steps of 1 MB of gradients, which are coded as 33 kB in 3 messages."""
    _, compression = trained(2)
    book = compression._runtime.ledger
    book.link, book.queued = found, queued
    book.codec_seconds, book.wait_seconds = 2 * coding, 2 * waiting
    book.aside_seconds, book._span_seconds = 2 * aside, 2 * (backward + coding - aside + waiting)
    return compression.stats()


@pytest.mark.parametrize(
    ("found", "times", "saved", "words"),
    [
        (timed(1e7), (0.002, 0.003), 0.045, "of 80 Mbit/s with a round trip of 0 ms"),
        (timed(1e7), (0.002, 0.003), 0.045, "saves at least 45 ms a step"),
        (timed(1e7), (0.002, 0.003), 0.045, "Nothing needs changing"),
        (timed(1e7), (0.002, 0.003, 0.03), 0.015, "would add 20 ms to 100 ms"),
        (timed(1e7), (0.002, 0.0, 0.2), 0, "may lose up to 2.0 ms a step or save up to 98 ms"),
        (timed(1e7), (0.002, 0.023), 0.025, "20 ms of the wait is for latency, slower ranks"),
        (timed(1e7), (0.002, 0.5), 0, "497 ms of the wait is for a slower rank"),
        (timed(1e7), (0.002, 0.02, 0, True), 0.028, "includes the GPU's own work"),
        (timed(1e9), (0.005, 0.0), -0.004, "loses at least 4.0 ms a step"),
        (timed(1e9), (0.005, 0.0), -0.004, "Use Auto()"),
        (timed(1e9), (0.005, 0.0, 0, True), 0, "may lose up to 5.0 ms"),
        (timed(1e9, 0.05), (0.005, 0.05), 0, "at least 322 Mbit/s with a round trip of 50 ms"),
        (timed(1e6, 0.05), (0.002, 0.08), 0.906, "of 8.0 Mbit/s with a round trip of 50 ms"),
        (timed(1e9, sustained=False), (0.005, 0.0), 0, "may lose up to 5.0 ms a step or save time"),
        (timed(1e9, 0.05, False), (0.005, 0.05), 0, "unknown speed"),
    ],
)
def test_the_verdict_comes_first_and_claims_what_is_sure(found, times, saved, words):
    stats = judged(found, *times)
    assert words in str(stats).splitlines()[0]
    assert stats.saved_seconds == pytest.approx(2 * saved, rel=0.01)
    assert stats.round_trip_seconds == found.trip


def test_coding_on_other_threads_is_no_sure_loss():
    found = timed(1e9)
    assert (
        judged(found, 0.005, 0).saved_seconds
        < 0
        == judged(found, 0.005, 0, aside=0.0045).saved_seconds
    )


def test_the_break_even_speed_is_never_rounded_to_zero():
    assert "faster than 0.77 Mbit/s" in str(judged(None, 10, 0))


def test_dense_gradients_hide_only_behind_what_follows_the_first(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(ledger, "perf_counter", lambda: now[0])
    job, compression = trained(1)
    book = compression._runtime.ledger
    book.link = timed(1e6)

    def least(told):
        before = compression.stats()
        now[0] += 0.5
        if told:
            book.note_gradient()
        now[0] += 0.125
        if told:  # A second model has its first gradient, and makes its handshake.
            book.note_gradient()
            book.start_span()
        now[0] += 0.125
        job.train([before.steps])
        book.codec_seconds, book.wait_seconds = before.codec_seconds, before.wait_seconds
        book.aside_seconds = before._aside_seconds
        return compression.stats(before).saved_seconds

    assert [least(True), least(False)] == pytest.approx([0.7, 0.2])


@pytest.mark.parametrize(
    ("made", "words"),
    [(hc.Auto, "do without"), (lambda: hc.OneBit(warmup_steps=5), "warmup_steps")],
)
def test_the_advice_fits_steps_that_are_dense_on_purpose(made, words):
    job = Job(made)
    job.train([0])
    job.compressors[0]._runtime.ledger.link = timed(1e12)
    assert words in job.compressors[0].stats().verdict


def test_a_broadcast_of_the_weights_lowers_the_ratio_and_not_the_saving():
    _, compression = trained(1)
    book = compression._runtime.ledger
    book.link, book.wait_seconds = timed(1e6), 10
    before = compression.stats()
    book.count_broadcast(10**6, 2)
    stats = compression.stats()
    assert stats.ratio == pytest.approx(2.8, abs=0.03)
    assert stats.saved_range == pytest.approx(before.saved_range)
    assert "ZeroRedundancyOptimizer" in stats.verdict and "plain optimizer" in str(stats)


@pytest.mark.parametrize(("hosts", "each"), [(2, 1), (5, 1), (2, 4), (3, 2), (3, 5), (4, 8)])
def test_a_broadcast_in_a_tree_counts_each_message_that_leaves_a_host(hosts, each):
    ranks, book = hosts * each, ledger.Ledger()
    # Counted from the root, a rank hears from the one whose number lacks its highest bit.
    pairs = [(rank, rank - (1 << rank.bit_length() - 1)) for rank in range(1, ranks)]
    leaving = sum(
        (root + one) % ranks // each != (root + other) % ranks // each
        for root in range(ranks)
        for one, other in pairs
    )
    book.note_layout("", each)
    book.count_broadcast(1000 * ranks**2, ranks, in_tree=True)
    stats = book.report()
    assert (stats.wire_bytes, stats.local_bytes) == (
        1000 * leaving,
        1000 * (ranks * (ranks - 1) - leaving),
    )


def test_a_broadcast_within_a_host_does_not_cross_the_link():
    job = Job(hc.OneBit, 4, world=World(4, hosts=[0, 0, 1, 1]))
    job.compressors[0]._runtime.ledger.count_broadcast(1000, 2)
    stats = job.compressors[0].stats()
    assert (stats.wire_bytes, stats.local_bytes) == (0, 500)


def test_a_reading_waits_once_for_a_device_and_not_again_until_the_next_sample():
    shapes = {f"w{number}": (40, 40) for number in range(8)}
    kernels = TorchKernels(torch.device("cpu"))
    job, waits = Job(lambda: make("onebit"), 2, shapes, kernels=kernels), []
    job.train([0])

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits.extend({function.__name__} & {"cpu", "item", "tolist", "__float__"})
            return function(*args, **kwargs or {})

    with Counting():
        first, second = job.compressors[0].stats(), job.compressors[0].stats()
    assert waits == ["cpu"] and first.tensors == second.tensors
    assert all(0.5 < tensor.relative_error < 1 for tensor in first.tensors.values())


def test_figures_of_all_kinds_are_read_in_their_order():
    figures = [Total(torch.arange(4.0)), 7.5, Total(torch.ones(0)), torch.tensor(2.0)]
    assert to_floats(figures) == [6, 7.5, 0, 2]


def test_readings_count_from_one_another():
    job, compression = trained(2, warmup_steps=2)
    warm = compression.stats(since=None)
    job.train([2, 3, 4])
    coded = compression.stats(since=warm)
    job.train([5])
    last, whole = compression.stats(since=coded), compression.stats()
    assert [stats.steps for stats in (warm, coded, last, whole)] == [2, 3, 1, 6]
    assert warm.ratio < 1.01 and last.ratio > 29 and last.tensors["w"].ratio > 29
    assert warm.wire_bytes + coded.wire_bytes + last.wire_bytes == whole.wire_bytes
    with pytest.raises(ValueError, match="this same compressor"):
        compression.stats(since=hc.OneBit().stats())
    with pytest.raises(TypeError, match="what an earlier stats"):
        compression.stats(True)


def test_as_dict_is_flat_numbers():
    stats = trained(1)[1].stats()
    figures = json.loads(json.dumps(stats.as_dict()))
    assert {type(value) for value in figures.values()} == {int, float}
    assert (figures["ratio"], figures["wire_bytes"]) == (stats.ratio, stats.wire_bytes)


class Network(threading.local):
    """A clock for each rank, which only the probe's transfers move.

    A connection's window starts at 16 kB and doubles with each trip. `card` is the most bytes a
    second on one connection, and `speeds` has those that leave each host.
    """

    def __init__(self, hosts, speeds, trip=0.0, card=math.inf, stall_at=None):
        self.hosts, self.speeds, self.trip, self.card = hosts, speeds, trip, card
        self.now, self.window, self.calls, self.stall_at = 0.0, 1 << 14, 0, stall_at

    def install(self, monkeypatch):
        run = Group.run

        def timed_run(group, collective):
            if collective.splits:
                self.calls += 1
                self.now += self.seconds(group.rank, collective.splits[0])
                self.now += self.calls == self.stall_at
            return run(group, collective)

        monkeypatch.setattr(Group, "run", timed_run)
        monkeypatch.setattr(link, "perf_counter", lambda: self.now)

    def seconds(self, rank, sends):
        host, size, trips = self.hosts[rank], max(sends), 1
        while self.window < size:
            self.window, trips = 2 * self.window, trips + 1
        speed = min(self.speeds[host] / self.hosts.count(host), self.card)
        return max(trips * self.trip, self.trip + size / speed)


def probe(monkeypatch, dense_bytes, hosts, *how, **more):
    """What all ranks have found, the most bytes that left a host, and the seconds taken."""
    network, world = Network(hosts, *how, **more), World(len(hosts), hosts=hosts)
    network.install(monkeypatch)
    ranks = [[rank for rank, own in enumerate(hosts) if own == host] for host in sorted({*hosts})]
    found, seconds = zip(
        *world.each(
            lambda r: (link.measure(world.groups[r], Native(), ranks, dense_bytes), network.now)
        )
    )
    (agreed,) = set(found)
    sent = max(sum(world.groups[rank].bytes_to_other_hosts for rank in host) for host in ranks)
    return agreed, sent, max(seconds)


@pytest.mark.parametrize("dense_bytes", [4000, MB // 2, 1000 * MB])
@pytest.mark.parametrize("trip", [1e-4, 0.05])
@pytest.mark.parametrize("speed", [1e5, 1e7, 1e10])
def test_the_probe_is_short_and_its_bounds_hold(speed, trip, dense_bytes, monkeypatch):
    found, sent, seconds = probe(monkeypatch, dense_bytes, [0, 1, 2], [speed] * 3, trip)
    assert sent < min(dense_bytes, 8 * MB) and seconds < 1.5
    assert found.trip == pytest.approx(trip, rel=0.11)
    assert found.least_seconds(speed) <= 1 <= found.most_seconds(speed)
    if dense_bytes < MB and dense_bytes / 4 / speed < 0.05 + 3 * trip:
        assert found.gbit == 0 and found.most_seconds(1) == math.inf
    elif speed * trip < min(dense_bytes / 4, 2 * MB):
        assert found.gbit == pytest.approx(8e-9 * speed, rel=0.01)
    else:
        assert 0 < found.gbit < 8e-9 * speed and not found.resolved


@pytest.mark.parametrize(
    ("hosts", "speeds", "more"),
    [
        ([0, 1], [1e8, 2e7], {}),
        ([0, 1], [2e7, 1e8], {}),
        ([0, 1, 0, 1, 0], [2e7] * 2, {}),
        ([0, 0, 1, 1, 2, 2], [2e7] * 3, {"card": 1e7}),
        *(([0, 1, 2], [2e7] * 3, {"stall_at": call}) for call in range(2, 10)),
    ],
)
def test_the_probe_finds_the_slowest_host_with_all_its_cards_and_despite_a_stall(
    hosts, speeds, more, monkeypatch
):
    found, sent, _ = probe(monkeypatch, 100 * MB, hosts, speeds, 1e-4, **more)
    assert found.gbit == pytest.approx(0.16, rel=0.01) and sent < 8 * MB


def test_a_direction_that_is_a_little_slower_raises_only_the_most_time(monkeypatch):
    found, _, _ = probe(monkeypatch, 100 * MB, [0, 1], [1e7, 5e6], 1e-4)
    assert (found.least_seconds(1e7), found.most_seconds(1e7)) == pytest.approx((1, 2), rel=0.01)


def test_the_link_is_timed_once_as_payloads_travel_unless_the_first_tensors_were_few(monkeypatch):
    network, sent = Network([0, 1], [1e8] * 2, 1e-4), []
    network.install(monkeypatch)
    monkeypatch.setattr(Group, "has_link", True)
    kernels, run = TorchKernels(torch.device("cpu")), Group.run
    monkeypatch.setattr(Group, "run", lambda g, c: (c.splits and sent.append(c.data), run(g, c))[1])
    job = Job(hc.OneBit, 2, {"few": (100,)}, kernels=kernels)
    assert job.compressors[0].stats().link_gbit == 0 and {*map(type, sent)} == {torch.Tensor}

    def connect(key):
        world, specs = job.cluster.world, [TensorSpec(key, (MB // 2,))]
        sent.clear()
        world.each(lambda r: Exchange(job.compressors[r]._runtime, specs, world.groups[r], kernels))
        return bool(sent)

    assert [connect("many"), connect("more")] == [True, False]
    assert [c.stats().link_gbit for c in job.compressors] == pytest.approx([0.8] * 2, rel=0.01)


def test_the_benchmark_faults_a_claim_on_either_side():
    dense, ours = np.array([0.53, 0.55]), np.array([0.12, 0.12])
    claims = (3.3, 3.4), (-0.4, -0.3), (0.3, 0.5)
    assert [fault(dense, ours, *claim) for claim in claims] == ["TOO HIGH", "TOO LOW", ""]
