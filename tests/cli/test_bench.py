"""The benchmarks run and count bytes rightly. Their times are not tested."""

import json
import os
import types

import pytest

from hvd_compress.cli import links, main
from hvd_compress.cli.bench import report, turns
from hvd_compress.kernels import instruction_sets
from tests.support import horovodrun, require_program, run

SHORT = "--models", "small", "--rounds", 1, "--steps", 2


def test_kernels(tmp_path, capsys):
    path = tmp_path / "out.json"
    arguments = "bench kernels --sizes 16K --methods fp16 topk,k=0.01 powersgd --json"
    assert main([*arguments.split(), str(path)]) == 0
    rows = json.loads(path.read_text())["kernels"]
    assert {row["back_end"] for row in rows} == {*instruction_sets(), "torch"}
    assert "x copy_" in capsys.readouterr().out
    seconds = sum(rows[0][f"{part}_seconds"] for part in ("encode", "decode", "python"))
    assert rows[0]["break_even_gbit"] == pytest.approx(16 * rows[0]["size"] / seconds / 1e9, 0.01)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_on_its_own_link_the_system_counts_the_bytes_that_stats_does(tmp_path):
    require_program("tc", "iproute2")
    if os.geteuid() and run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("a network namespace needs root")
    ours = ["onebit", "ddp:onebit", "quantize,exchange=sharded", "fp16", "topk,k=0.05"]
    methods = "--methods", "alone", "hvd-none", "ddp-powersgd", *ours
    where = "--links", "10gbit", "--frameworks", "torch", "keras"
    done = run(["hvd-compress", "bench", *SHORT, *methods, *where], 600, cwd=tmp_path)
    rows = json.loads((tmp_path / "bench.json").read_text())["steps"]
    counted = [row for row in rows if row["method"] in ours]
    assert len(counted) == 9 and "Gbit/s" in done.stdout and (tmp_path / "bench.png").exists()
    for row in counted:  # Horovod's idle chatter grows with the time taken.
        assert 0 <= row["counted_bytes"] - row["wire_bytes"] < 0.1 * row["wire_bytes"] + 3e5
    dense = next(row for row in rows if row["method"] == "hvd-none")
    assert dense["counted_bytes"] == pytest.approx(counted[0]["dense_bytes"], rel=0.05)


@pytest.mark.slow
def test_on_hosts_it_counts_what_leaves_each_host(tmp_path):
    require_program("ip", "iproute2")
    if os.geteuid() and run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("a network namespace needs root")
    flat = "onebit,hierarchical=false,exchange=gather"
    methods = "--methods", "hvd-none", "onebit", "ddp:onebit", flat, "fsdp:onebit", "fsdp-alone"
    where = "--hosts", "2x2", "--rtt", "200us"
    done = run(["hvd-compress", "bench", *SHORT, *methods, *where], cwd=tmp_path)
    dense, *ours, alone = json.loads((tmp_path / "bench.json").read_text())["steps"]
    assert dense["hosts"] == "2x2" and "hosts 2x2, loopback, round trip 0.2 ms" in done.stdout
    assert alone["counted_bytes"] < 3e5
    for row, ratio in zip(ours, (41, 41, 14.5, 27.5)):
        share = 2 / 3 if row["method"] == "fsdp:onebit" else 1  # Its dense ring has only two ranks.
        assert share * dense["counted_bytes"] == pytest.approx(row["dense_bytes"], rel=0.05)
        assert row["dense_bytes"] / row["wire_bytes"] == pytest.approx(ratio, rel=0.03)
        assert 0 <= row["counted_bytes"] - row["wire_bytes"] < 0.1 * row["wire_bytes"] + 3e5


@pytest.mark.parametrize("typed", ["50ms", "50 MS", "50 msec", ".05s", "0.05 seconds", "50000µs"])
def test_a_round_trip_is_read_as_people_type_it(typed):
    assert (links.rtt_seconds(typed), links.rtt_seconds("0")) == (0.05, 0)


@pytest.mark.parametrize("typed", ["50", "-5ms", "50s", "50mbit", "ms", ""])
def test_a_round_trip_that_could_be_misread_is_refused(typed):
    with pytest.raises(ValueError, match="such as 50ms"):
        links.rtt_seconds(typed)


@pytest.mark.parametrize(
    ("seconds", "steps", "calls"),
    [
        (0.1, None, [1, 2, 5, 5, 5, 5]),
        (1.6, None, [1, 2, 5, 4]),
        (6.0, None, [1, 2]),
        (60.0, None, [1, 1]),
        (60.0, 2, [1, 2, 3, 3, 3, 3]),
    ],
)
def test_a_slow_method_takes_fewer_steps_unless_they_are_given(seconds, steps, calls):
    asked = []

    def train(count):
        asked.append(count)
        return [seconds] * count

    one_rank = types.SimpleNamespace(rank=lambda: 0, allgather_object=lambda value: [value])
    job = {"framework": "torch", "link": "loopback", "rtt": 0, "rounds": None, "steps": steps}
    (row,) = turns.take_turns(one_rank, job, "wide", {"ddp": turns.Contender(train, steady=True)})
    assert (asked, row["step_seconds"]) == (calls, seconds)


def test_fsdp_is_compared_with_its_own_peers():
    case = {"framework": "torch", "model": "wide", "ranks": 2, "link": "1gbit", "counted_bytes": 0}
    steps = {"alone": 1, "ddp": 9, "ddp-fp16": 3, "fsdp-alone": 2, "fsdp": 8}
    rows = [{**case, "method": method, "step_seconds": step} for method, step in steps.items()]
    lines = [line.split()[:4] for line in report.table("steps", rows).splitlines()]
    assert ["ddp-fp16", "3000", "3.00", "3.00"] in lines
    assert ["fsdp", "8000", "4.00", "1.00"] in lines


@pytest.mark.parametrize("layout", ["4", "1x4", "0,1,0,1"])
def test_a_layout_that_horovodrun_cannot_make_is_refused(layout, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--hosts", layout])
    assert "such as 2x4" in capsys.readouterr().err


@pytest.mark.slow
def test_under_horovodrun_it_uses_those_ranks(tmp_path):
    horovodrun(3, "-m", "hvd_compress.cli", "bench", *SHORT, "--methods", "onebit", cwd=tmp_path)
    (row,) = json.loads((tmp_path / "bench.json").read_text())["steps"]
    assert (row["ranks"], row["link"]) == (3, "own network")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--methods onebti", "nearest is 'onebit'"),
        ("--methods DDP ddp-fp61", "ddp-fp61: the nearest is the peer 'ddp-fp16'"),
        ("--methods HVD_None DDP:onebti", "nearest is 'onebit'"),
        ("--methods topk,0.01", "key=value"),
        ("--methods topk", "needs the key 'k'"),
        ("--frameworks keras --models gpt2", "keras has no model gpt2"),
        ("--methods FSDP:onebti", "nearest is 'onebit'"),
        ("--methods fsdp --hosts 3+1", "hosts of one size"),
        ("--rtt 0 50ms", "--rtt is between hosts"),
        ("--json missing/out.json", "cannot write"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_runs(arguments, named, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert named in capsys.readouterr().err
