"""Runs many cases in one launch, so that no failing case hides another.

A failure leaves the ranks out of step, so it ends the launch. The next launch takes the rest.
"""

import json
import time

import pytest

_OPTIONS = (
    "-x -q --tb=short --disable-warnings -p no:cacheprovider -p no:xdist -p tests.ranks.journal "
    "-o addopts= -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true"
)


def cases(names):
    """The paths of these files in tests/ranks."""
    return [f"tests/ranks/cases_{name}.py" for name in names.split()]


def run_cases(launch, ranks, arguments, folder, timeout=900):
    """`launch(*arguments, **how)` starts Python on all ranks. `arguments` are pytest's."""
    deadline, done, passed, failures = time.monotonic() + timeout, set(), set(), {}
    while (left := deadline - time.monotonic()) > 0:
        (notes := folder / f"launch-{len(failures)}").mkdir()
        (notes / "done.json").write_text(json.dumps([*done, *failures]))
        command = "-m", "pytest", *_OPTIONS.split(), f"--journal={notes}", *arguments
        try:
            launch(*command, timeout=left)
            error = ""
        except pytest.fail.Exception as failure:
            error = str(failure)
        journals = [
            list(map(json.loads, path.read_text().splitlines())) for path in notes.glob("*.jsonl")
        ]
        done |= _ended_on_all(journals, ranks)
        passed |= done & {case for journal in journals for case in _noted(journal, "passed")}
        culprit, text = _culprit(journals, done)
        if culprit:
            failures[culprit] = text or f"It crashed or hung; {error}"
        wanted = {note[2] for journal in journals for note in journal if note[1] == "collected"}
        complete = wanted == {len(done | failures.keys())} != {0}
        if not culprit and (error or not complete):
            failures["the launch itself"] = error or "Some cases were not run on all ranks."
        if complete or not culprit:
            break
    else:
        failures["the cases that are left"] = f"They were not run within {timeout} s."
    if not (passed or failures):
        failures["the launch itself"] = "Every case was skipped."
    if failures:
        summary = f"{len(passed)} cases passed, and these failed: {', '.join(failures)}"
        details = [f"---- {case}\n{text}" for case, text in failures.items()]
        pytest.fail("\n\n".join([summary, *details]), pytrace=False)


def _ended_on_all(journals, ranks):
    """The cases that every rank has run without a failure."""
    each = [_noted(journal, "ended") - _noted(journal, "failed") for journal in journals]
    return set.intersection(*each) if len(each) == ranks else set()


def _culprit(journals, done):
    """The case that failed first, with its error, or else the first that some rank did not end."""
    notes = sorted((note for journal in journals for note in journal), key=lambda note: note[3])
    for wanted in ("failed", "started"):
        for case, outcome, text, _ in notes:
            if outcome == wanted and case not in done:
                return case, text
    return None, ""


def _noted(journal, outcome):
    return {note[0] for note in journal if note[1] == outcome}
