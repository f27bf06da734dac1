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

_UNSEEN = (
    "hvd-compress: Nothing was compressed on this host, where no optimizer was seen to step. A "
    "script hides its training if it starts Python with -I, -E or -S, or replaces PYTHONPATH. Have "
    "it keep the old value, as in PYTHONPATH=$PWD:$PYTHONPATH."
)
_BEYOND_SHELL_DESCRIPTORS = 100


def start() -> str:
    """Lock a new file until this process ends, whatever program it becomes. Gives its path."""
    descriptor, path = tempfile.mkstemp(prefix="hvd-compress-")
    inherited = fcntl.fcntl(descriptor, fcntl.F_DUPFD, _BEYOND_SHELL_DESCRIPTORS)
    os.close(descriptor)
    fcntl.lockf(inherited, fcntl.LOCK_EX)
    script, nowhere = [sys.executable, "-I", "-S", __file__, path], subprocess.DEVNULL
    subprocess.run(script, stdin=nowhere, stdout=nowhere, cwd="/", start_new_session=True)
    return path


def _watch(path: str) -> None:
    with open(path, "w") as file, contextlib.suppress(OSError):
        if os.fork() == 0:  # The command must not find a child that it has not started.
            fcntl.lockf(file, fcntl.LOCK_EX)
            os.remove(path)
            print(_UNSEEN, file=sys.stderr)


if __name__ == "__main__":
    _watch(sys.argv[1])
