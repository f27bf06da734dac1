"""`python -m hvd_compress.cli`, for where `hvd-compress` is not on the path."""

import sys

from . import main

sys.exit(main())
