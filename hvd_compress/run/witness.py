"""Says so if the command of `hvd-compress run` ends, and no process was seen to train.

The command may be a shell script, or a Python that ignores our `sitecustomize`, so nothing of ours
need run in it. It therefore holds a lock on a file, which the first process that trains deletes,
and this script waits for that lock. It runs without the package on its path.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile

#: The path of that file.
VARIABLE = "HVD_COMPRESS_RUN_FILE"
_UNSEEN = (
    "hvd-compress: The command has ended, and no training was seen on this host. If a script did "
    "train here, it was not compressed: look for a Python that is started with -I, -E or -S, or "
    "with a PYTHONPATH that drops the old value."
)


def start() -> str:
    """Lock a new file until this process ends, whatever program it becomes. Gives its path."""
    dismiss()  # This one speaks for an `hvd-compress run` that has started it.
    descriptor, path = tempfile.mkstemp(prefix="hvd-compress-")
    # Shell scripts take low and round numbers for their own files.
    lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) * 7 // 8
    inherited = fcntl.fcntl(descriptor, fcntl.F_DUPFD, lowest)
    os.close(descriptor)
    fcntl.lockf(inherited, fcntl.LOCK_EX)
    script, nowhere = [sys.executable, "-I", "-S", __file__, path], subprocess.DEVNULL
    subprocess.run(script, stdin=nowhere, stdout=nowhere, cwd="/", start_new_session=True)
    return path


def dismiss() -> None:
    with contextlib.suppress(OSError):
        os.remove(os.environ.get(VARIABLE, ""))


def _watch(path: str) -> None:
    with open(path, "w") as file, contextlib.suppress(OSError):
        if os.fork() == 0:  # The command must not find a child that it has not started.
            fcntl.lockf(file, fcntl.LOCK_EX)
            os.remove(path)
            print(_UNSEEN, file=sys.stderr)


if __name__ == "__main__":
    _watch(sys.argv[1])
