"""The job that this process is a rank of."""

import os

import numpy as np

from tests.support import assert_same_bits

if os.environ["CASES_FRAMEWORK"] == "torch":
    from .routes_torch import ROUTES, hvd
else:
    from .routes_tensorflow import ROUTES, hvd

__all__ = ["RANK", "ROUTES", "SIZE", "assert_equal_on_all_ranks", "hvd"]

RANK, SIZE = hvd.rank(), hvd.size()


def assert_equal_on_all_ranks(arrays):
    own = [np.asarray(array) for array in arrays]
    for theirs in hvd.allgather_object(own):
        for got, wanted in zip(theirs, own):
            assert_same_bits(got, wanted)
