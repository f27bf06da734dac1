"""Puts off signal handlers while ranks must act together.

A Ctrl-C or a pre-emption handler that ran in the middle of an exchange would leave one rank out of
step with the others. It runs when the exchange has ended instead.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "ALRM", "HUP", "USR1", "USR2")
]
#: An exchange that is stuck must not swallow a signal, so after this time it is sent again.
PATIENCE_SECONDS = 30.0
_deferring = False


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run the Python handlers of signals after this block, or at once on a second signal."""
    global _deferring
    if _deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))}
    held: list[tuple[int, threading.Timer]] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            release(number)
            return
        again = threading.get_ident(), number
        timer = threading.Timer(PATIENCE_SECONDS, signal.pthread_kill, again)
        held.append((number, timer))
        timer.start()

    def release(*numbers: int) -> None:
        for number in handlers:
            if signal.getsignal(number) is hold:  # The block may have set a handler of its own.
                signal.signal(number, handlers[number])
        while held:
            number, timer = held.pop()
            timer.cancel()
            numbers = (number, *numbers)
        for number in dict.fromkeys(numbers):
            signal.raise_signal(number)

    _deferring = True
    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        _deferring = False
        release()
