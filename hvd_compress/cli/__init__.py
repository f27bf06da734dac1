"""The `hvd-compress` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .._version import __version__
from . import bench, doctor, install_horovod, run
from .errors import CommandError

_COMMANDS = {
    "run": (run, "run a training command with compression, and no change to its scripts"),
    "install-horovod": (install_horovod, "build Horovod 0.28.1 for the installed frameworks"),
    "doctor": (doctor, "check the installation, and say how to mend what is wrong"),
    "bench": (bench, "time the codecs, or whole training steps, beside their peers"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hvd-compress")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except CommandError as error:
        print(f"hvd-compress {args.command}: {error}", file=sys.stderr)
        return 1
