"""Saving, loading and resizing the state."""

import io
import json
import os
import signal
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import hvd_compress as hc
from benchmarks.inprocess import World
from hvd_compress.checkpoint.archive import ArrayStream
from hvd_compress.exchange import handshake
from hvd_compress.state import STATE_VERSION
from tests.support import FIXTURES, MAIN, assert_same_bits, make, run

from .job import SHAPES, Job, assert_same_means


def trained(name="onebit", ranks=2, **options):
    job = Job(lambda: make(name, momentum=0.5, **options), ranks)
    job.train(range(3))
    return job


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "state.hvdc"


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("name", MAIN)
def test_resume_is_bit_exact(name, ranks, path):
    first = trained(name, ranks)
    first.save(path)
    loaded, handed = (Job(lambda: make(name, momentum=0.5), ranks) for _ in range(2))
    loaded.load(path)
    for source, target in zip(first.compressors, handed.compressors):
        target.load_state_dict(source.state_dict())
    wanted = first.train(range(3, 6))
    assert_same_means(loaded.train(range(3, 6)), wanted)
    assert_same_means(handed.train(range(3, 6)), wanted)


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (2, 3, {}),
        (5, 2, {}),
        (2, 6, {}),
        (5, 1, {}),
        (5, 5, {"bucket_bytes": 3000}),
        (5, 5, {"exchange": "gather"}),
        (5, 5, {"exclude": "matrix"}),
    ],
)
@pytest.mark.parametrize("name", ["onebit", "topk"])
def test_another_layout_keeps_the_pending_mean(name, before, after, options, path):
    first = Job(lambda: make(name), before)
    first.train(range(3))
    first.save(path)
    second = Job(lambda: make(name, **options), after)
    second.load(path)
    sent = second.step([{n: np.zeros(s) for n, s in SHAPES.items()}] * after)["matrix"]
    assert abs(first.pending()).max() > 0.5
    np.testing.assert_allclose(sent + second.pending(), first.pending(), atol=1e-5)


def test_an_elastic_resize_keeps_the_pending_mean_and_the_counters():
    job = Job(lambda: make("randomk"), 2)
    job.train(range(3))
    wanted = job.pending()
    grown = Job([make("randomk"), *job.compressors], world=World(3, elastic=True))
    np.testing.assert_allclose(grown.pending(), wanted, atol=1e-5)
    grown.train([3])
    assert {c.state_dict()["tensors"]["matrix"]["step"] for c in grown.compressors} == {4}


@pytest.mark.parametrize("staying", [[1], [0, 2]])
def test_ranks_that_leave_an_elastic_job_hand_their_state_over(staying):
    job = Job(
        lambda: make("onebit", exchange="sharded"), 3, world=(world := World(3, elastic=True))
    )
    job.train(range(3))
    wanted = job.pending()
    world.each(
        lambda rank: handshake.pool_state(job.compressors[rank]._runtime, world.groups[rank])
    )
    left = [job.compressors[rank] for rank in staying]
    shrunk = Job(left, world=World(len(left), elastic=True))
    np.testing.assert_allclose(shrunk.pending(), wanted, atol=1e-5)


def test_one_ranks_state_on_all_ranks_is_refused():
    job = trained()
    state = job.compressors[0].state_dict()
    job.compressors[1].load_state_dict(state)
    with pytest.raises(ValueError, match="Each rank needs its own state"):
        job.train([3])
    fresh = [make("onebit", momentum=0.5) for _ in range(2)]
    fresh[0].load_state_dict(state)
    with pytest.raises(ValueError, match="rank 1 has none"):
        Job(fresh)


def rewrite(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change(members[member])
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def as_newer_format(manifest):
    return json.dumps({**json.loads(manifest), "version": STATE_VERSION + 1})


def with_field(name, value):
    def change(text):
        manifest = json.loads(text)
        manifest["ranks"][1]["matrix"][name] = value
        return json.dumps(manifest)

    return lambda path: rewrite(path, "manifest.json", change)


DAMAGES = {
    "negative step": (with_field("step", -1), "step cannot be -1"),
    "zero scale": (with_field("scale", 0), "scale cannot be 0"),
    "unit of NaN": (with_field("unit", float("nan")), "unit cannot be nan"),
    "no step": (with_field("step", None), "truncated, damaged"),
    "another shape": (with_field("shape", [90, 60]), "disagree on the shape"),
    "truncated": (lambda p: p.write_bytes(p.read_bytes()[:-100]), "truncated, damaged"),
    "empty": (lambda p: p.write_bytes(b""), "truncated, damaged"),
    "bit flip": (flip_a_bit, "truncated, damaged"),
    "short member": (lambda p: rewrite(p, "rank-1.f32", lambda b: b[:-4]), "truncated, damaged"),
    "missing": (lambda p: p.unlink(), "No such file"),
    "newer": (lambda p: rewrite(p, "manifest.json", as_newer_format), "upgrade hvd_compress"),
    "another codec": (lambda p: trained("topk").save(p), "saved with compressor='topk'"),
    "another model": (
        lambda p: Job(lambda: make("onebit", momentum=0.5), 2, {"matrix": (3,)}).save(p),
        "another model: 'matrix' has shape",
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_is_refused_on_every_rank_and_changes_nothing(damage, path):
    job, twin = trained(), trained()
    job.save(path)
    job.train([3])
    spoil, message = DAMAGES[damage]
    spoil(path)

    def load(rank):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            hc.load(job.compressors[rank], path)

    job.cluster.world.each(load)
    assert_same_means(job.train([4]), twin.train([3, 4]))


def test_any_loss_or_change_of_bytes_is_called_damage_or_does_no_harm(path):
    (job := Job(lambda: make("onebit"), 1, {"w": (9,)})).save(path)
    whole = path.read_bytes()
    for at in range(len(whole) - 4):
        for piece in (b"", bytes(byte ^ 0xA5 for byte in whole[at : at + 4])):
            path.write_bytes(whole[:at] + piece + whole[at + 4 :])
            try:
                hc.load(compression := make("onebit"), path)
                assert compression.state_dict() == job.compressors[0].state_dict()
            except ValueError as error:
                assert "damaged" in str(error)


@pytest.mark.parametrize("work", [hc.save, hc.load])
@pytest.mark.parametrize(
    ("first", "message"), [(None, "file's name, not None"), ("s3://bucket/state", "not a URL")]
)
def test_only_rank_0s_path_counts(work, first, message, path):
    (job := trained()).save(path)

    def call(rank):
        work(job.compressors[rank], None if rank else path)
        with pytest.raises((TypeError, ValueError), match=f"cannot .* {first} .*{message}"):
            work(job.compressors[rank], path if rank else first)

    job.cluster.world.each(call)


def test_a_path_may_start_at_home(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    hc.save(hc.OneBit(), f"~/{path.name}")
    assert path.exists()


def test_a_save_that_overlaps_another_leaves_one_of_their_files_whole(path, monkeypatch):
    first, second, read = trained(ranks=1), trained("topk", 1), ArrayStream.readinto

    def readinto(stream, buffer):
        monkeypatch.undo()
        second.save(path)
        second.load(path)
        return read(stream, buffer)

    monkeypatch.setattr(ArrayStream, "readinto", readinto)
    first.save(path)
    first.load(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_place_that_cannot_be_written_is_reported_on_every_rank(tmp_path):
    job = trained()

    def save(rank):
        with pytest.raises(OSError, match="cannot save"):
            hc.save(job.compressors[rank], tmp_path)

    job.cluster.world.each(save)
    assert not list(tmp_path.parent.glob("*.partial"))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_fails_within_save_is_named_on_all_and_the_old_file_stays(
    rank, path, monkeypatch
):
    job, read = trained(ranks=3), ArrayStream.readinto
    job.save(path)
    whole = path.read_bytes()
    doomed = job.compressors[rank]._runtime.store.tensors["matrix"].arrays["residual"]

    def readinto(stream, buffer):
        if any(array is doomed for array in stream._arrays):
            raise MemoryError("no room")
        return read(stream, buffer)

    def save(own):
        with pytest.raises(MemoryError, match=rf"\(rank {rank}\): no room"):
            hc.save(job.compressors[own], path)

    monkeypatch.setattr(ArrayStream, "readinto", readinto)
    job.cluster.world.each(save)
    assert path.read_bytes() == whole and list(path.parent.iterdir()) == [path]
    assert_same_means(job.train([3]), trained(ranks=3).train([3]))


def test_ranks_that_call_different_functions_are_told(path):
    job = trained()

    def call(rank):
        with pytest.raises(RuntimeError, match=r"called save\(\) while rank 1 called load"):
            (hc.save, hc.load)[rank](job.compressors[rank], path)

    job.cluster.world.each(call)


def test_save_and_load_take_little_memory(path, monkeypatch):
    monkeypatch.setattr("hvd_compress.checkpoint.transfer._CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr("hvd_compress.checkpoint.archive._READ_BYTES", 1 << 16)
    job = Job(lambda: make("onebit"), 2, {"w": (1 << 21,)})
    job.train([0])
    wanted = job.pending("w")
    tracemalloc.start()
    job.save(path)
    job.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 8
    assert_same_bits(job.pending("w"), wanted)


def test_each_part_of_the_file_crosses_the_network_once(path):
    job = Job(lambda: make("onebit"), 8, {f"w{index}": (500,) for index in range(100)})
    job.train([0])
    for work in (job.save, job.load):
        before = sum(group.bytes_sent for group in job.cluster.world.groups)
        work(path)
        sent = sum(group.bytes_sent for group in job.cluster.world.groups) - before
        assert 0.8 < sent / path.stat().st_size < 1.1


def test_a_state_dict_goes_through_torchs_safe_loader():
    job, twin = trained(), Job(lambda: make("onebit", momentum=0.5))
    for source, target in zip(job.compressors, twin.compressors):
        torch.save(source.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_means(twin.train([3]), job.train([3]))


def test_a_kill_during_a_save_leaves_the_previous_file(path):
    trained().save(path)
    whole = path.read_bytes()
    program = f"""
import os, zipfile, hvd_compress
zipfile.ZipFile.close = lambda self: os.kill(os.getpid(), {int(signal.SIGKILL)})
hvd_compress.save(hvd_compress.OneBit(), {os.fspath(path)!r})
"""
    assert run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    assert path.read_bytes() == whole
    (abandoned,) = path.parent.glob("*.partial")
    (anothers := path.with_name(f"{path.name}.model.partial")).touch()
    for file in (abandoned, anothers):
        os.utime(file, (0, 0))
    trained().save(path)
    assert set(path.parent.iterdir()) == {path, anothers}


@pytest.mark.parametrize("name", ["onebit", "powersgd"])
def test_format_1_opens_whole(name):
    path, wanted = FIXTURES / f"{name}-1.hvdc", np.load(FIXTURES / f"{name}-1.npz")
    config = json.loads(zipfile.ZipFile(path).read("manifest.json"))["config"]
    job = Job(lambda: hc.from_config(config), 2, {"weight": (30, 40), "bias": (5,)})
    job.load(path)
    arrays = {
        f"{rank}/{key}/{field}": array
        for rank, compression in enumerate(job.compressors)
        for key, state in compression.state_dict()["tensors"].items()
        for field, array in state["arrays"].items()
    }
    assert set(arrays) == set(wanted) - {"gradient", "next"}
    for key, array in arrays.items():
        assert_same_bits(array, wanted[key])
    given = {"weight": wanted["gradient"], "bias": np.ones(5, np.float32)}
    got = job.step([given] * 2, given, scale=4, rate=0.25)["weight"]
    np.testing.assert_allclose(got, wanted["next"], atol=1e-3)


def test_a_stored_sketch_opens_whole():
    job = Job(lambda: make("sketch"), 3, {"matrix": (20, 60)})
    job.load(FIXTURES / "sketch-1" / "state.hvdc")
    stored = np.load(FIXTURES / "sketch-1" / "next.npz")
    got = job.step([{"matrix": own} for own in stored["gradients"]])
    assert_same_bits(got["matrix"], stored["mean"])


def test_format_3_opens_whole():
    job, stored = (
        Job(lambda: make("topk"), 2, {"matrix": (20, 60)}),
        np.load(FIXTURES / "habits-3.npz"),
    )
    job.load(FIXTURES / "habits-3.hvdc")
    state = job.compressors[1].state_dict()["tensors"]["matrix"]
    assert state["habits"] == json.loads(str(stored["habits"])) and len(state["habits"]) == 11
    assert state["arrays"].keys() == {"residual", "postponed"}
    for name, array in state["arrays"].items():
        assert_same_bits(array, stored[name])


@pytest.mark.parametrize("given", [False, True])
def test_older_state_that_missed_its_scaler_is_not_enlarged(given):
    options = {"loss_scale": lambda: 1024} if given else {}
    job = Job(lambda: make("sketch", **options), 3, {"matrix": (20, 60)})
    job.load(FIXTURES / "sketch-1" / "state.hvdc")
    before = job.pending() * (1024 if given else 1)
    sent = job.step([{"matrix": np.zeros((20, 60))}] * 3, scale=1024)["matrix"]
    np.testing.assert_allclose(sent + 1024 * job.pending(), before, atol=abs(before).max() / 1e4)
