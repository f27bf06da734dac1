"""Signal handlers wait while ranks act together, but not for ever."""

import signal
import time

import pytest

from hvd_compress.transport import signals


@pytest.fixture
def heard():
    numbers = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, before)


def test_a_handler_runs_once_after_the_outermost_block(heard):
    handler = signal.getsignal(signal.SIGUSR1)
    with signals.deferred():
        with signals.deferred():
            signal.raise_signal(signal.SIGUSR1)
        assert not heard
    assert heard == [signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) is handler


def test_a_second_signal_is_handled_at_once(heard):
    with signals.deferred():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        assert heard == [signal.SIGUSR1]
    assert heard == [signal.SIGUSR1]


def test_a_block_that_is_stuck_gets_the_signal_in_the_end(heard, monkeypatch):
    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.01)
    with signals.deferred():
        signal.raise_signal(signal.SIGUSR1)
        deadline = time.monotonic() + 60
        while not heard and time.monotonic() < deadline:
            time.sleep(0.01)
        assert heard


def test_a_handler_that_the_block_sets_stays(heard):
    with signals.deferred():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN
