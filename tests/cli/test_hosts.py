"""Hosts that are made of namespaces."""

import json
import os

import pytest

from hvd_compress.cli.hosts import Layout
from tests.support import on_hosts

# Rank 0 sends a megabyte to each other rank. Each rank then writes down what it has seen.
PROGRAM = """
import json, os, pathlib, socket, sys, time
from hvd_compress.cli.hosts import link_bytes

rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], 5000)
if rank == 0:
    server = socket.create_server(address)
    for _ in range(2):
        with server.accept()[0] as peer:
            peer.sendall(bytes(10**6))
            peer.recv(1)
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    peer.makefile("rb").read(10**6)
seen = socket.gethostname(), os.environ["LOCAL_RANK"], link_bytes() // 10**6
pathlib.Path(sys.argv[1], str(rank)).write_text(json.dumps(seen))
"""


@pytest.mark.parametrize(
    ("text", "hosts"),
    [(" 2 X 2", (0, 0, 1, 1)), ("3+1", (0, 0, 0, 1)), ("0,1,0", (0, 1, 0))],
)
def test_layouts(text, hosts):
    assert Layout.parse(text).hosts == hosts
    assert str(Layout(hosts)) == text.replace(" ", "").lower()


def test_a_mesh_has_a_row_for_each_host():
    assert Layout.parse("0,1,0,1").mesh() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("text", ["", "4", "0x2", "2x0", "2+0", "0,2", "two"])
def test_a_wrong_layout_is_shown_the_right_ones(text):
    with pytest.raises(ValueError, match="such as 2x4"):
        Layout.parse(text)


@pytest.mark.slow
@pytest.mark.parametrize("rtt", [0, 0.02])
def test_a_link_counts_only_what_leaves_its_host(rtt, tmp_path):
    on_hosts("0,1,0", "-c", PROGRAM, tmp_path, launcher="torch", rtt=rtt, timeout=60)
    seen = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)]
    assert seen[:2] == [["host0", "0", 1], ["host1", "0", 0]] and seen[2][:2] == ["host0", "1"]
    assert os.uname().nodename != "host0"


@pytest.mark.slow
def test_no_answer_from_another_host_comes_before_the_round_trip():
    """Nothing listens on that port, so the answer is a refusal. A busy machine only delays it."""
    program = """
import socket, time
other = "host1" if socket.gethostname() == "host0" else "host0"
for _ in range(3):
    started = time.monotonic()
    socket.socket().connect_ex((other, 5000))
    assert time.monotonic() - started >= 0.05
"""
    on_hosts("2x1", "-c", program, launcher="torch", rtt=0.05, timeout=60)


@pytest.mark.slow
def test_a_failing_rank_ends_the_launch():
    program = "import os, time; os._exit(3) if os.environ['RANK'] == '1' else time.sleep(600)"
    done = on_hosts("2x1", "-c", program, launcher="torch", timeout=60, check=False)
    assert done.returncode == 3
