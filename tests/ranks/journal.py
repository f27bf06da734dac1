"""A pytest plugin for the ranks of a launch: each notes its cases, and leaves out earlier ones.

tests/launches/runner.py reads the notes, which outlast a rank that crashes or is killed.
"""

import json
import time
import uuid
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="the folder for this launch's notes")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("--journal")))


class Journal:
    def __init__(self, folder):
        self.done = set(json.loads((folder / "done.json").read_text()))
        self.path = folder / f"{uuid.uuid4()}.jsonl"

    def note(self, case, outcome, text=""):
        with self.path.open("a") as file:
            print(json.dumps([case, outcome, text, time.time()]), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        self.note("", "collected", len(items))
        items[:] = [item for item in items if item.nodeid not in self.done]

    def pytest_runtest_logstart(self, nodeid):
        self.note(nodeid, "started")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.note(report.nodeid, "failed", report.longreprtext)
        elif report.passed and report.when == "call":
            self.note(report.nodeid, "passed")

    def pytest_runtest_logfinish(self, nodeid):
        self.note(nodeid, "ended")
