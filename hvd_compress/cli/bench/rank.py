"""A rank that `bench` starts itself. Its arguments are the job and a file for the rows."""

import json
import sys
from pathlib import Path

from ..errors import CommandError
from . import _timer

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    try:
        rows = _timer(job["framework"]).measure(job)
    except CommandError as error:
        sys.exit(str(error))
    if rows:
        Path(sys.argv[2]).write_text(json.dumps(rows))
