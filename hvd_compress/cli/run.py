"""`hvd-compress run`: becomes the command, with our `sitecustomize` first on Python's path."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from ..run import CONFIG_VARIABLE, witness
from .bench import methods
from .errors import CommandError

_SITE = Path(__file__).parents[1] / "run" / "site"
_SPEC = (
    "a codec with its options, such as onebit or sketch,ratio=100, or a JSON file of a config; "
    "none trains dense"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hvd-compress run SPEC -- COMMAND..."
    parser.add_argument("spec", metavar="SPEC", type=methods.plain, help=_SPEC)
    parser.add_argument("program", metavar="COMMAND", nargs=argparse.REMAINDER, help="as usual")


def run(args: argparse.Namespace) -> int:
    spec = "none" if args.spec in (methods.DENSE, "ddp") else args.spec
    if spec in methods.PEERS:
        raise CommandError(f"{spec} is a peer that only `bench` runs. SPEC is {_SPEC}.")
    try:
        config = methods.compressor(spec).get_config()
    except (OSError, TypeError, ValueError) as error:
        raise CommandError(f"{spec}: {error}. SPEC comes first, and is {_SPEC}.") from error
    if not (command := args.program[args.program[:1] == ["--"] :]):
        raise CommandError(f"name a command, as in: hvd-compress run {spec} -- torchrun train.py")
    path = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    os.environ.update({CONFIG_VARIABLE: json.dumps(config), "PYTHONPATH": path})
    with contextlib.suppress(OSError):  # The command does not need a temporary file or a lock.
        os.environ[witness.VARIABLE] = witness.start()
    # Python ignores these signals, and a program must not.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        witness.dismiss()
        hint = " Start a script with python or a launcher." * command[0].endswith(".py")
        print(f"hvd-compress run: {command[0]}: {error.strerror}.{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
