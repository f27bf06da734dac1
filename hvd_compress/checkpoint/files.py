"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

# A partial file that has not been written to for this long was left by a job that was killed.
_ABANDONED_SECONDS = 600


def as_path(typed: str | os.PathLike[str]) -> Path:
    if not isinstance(typed, (str, os.PathLike)):
        raise TypeError(f"path must be a file's name, not {typed!r}")
    if "://" in os.fspath(typed):
        raise ValueError("path must be in the file system, and not a URL. Copy the file yourself.")
    return Path(typed).expanduser()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file of this call's own to write, which replaces `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                other.unlink()
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
