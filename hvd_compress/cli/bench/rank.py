"""A rank that `bench` starts itself. Its arguments are the job and a file for the rows."""

import json
import sys
from pathlib import Path

from . import _timer

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if rows := _timer(job["framework"]).measure(job):
        Path(sys.argv[2]).write_text(json.dumps(rows))
