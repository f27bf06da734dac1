"""The rules for state that goes with a checkpoint of a trainer's or of Keras's.

The user has asked for that checkpoint, and it is good without the residuals. So state that cannot
be saved, is missing, or is of other weights costs only a warning.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

from ..compressors import Compressor
from ..exchange import OTHER_WEIGHTS
from . import group_of


@contextlib.contextmanager
def saving() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(
            f"The checkpoint lacks the compressor's state, so its residuals will resume from zero: "
            f"{error}",
            stacklevel=3,
        )


def resume(
    compression: Compressor,
    load: Callable[[], None],
    name: object,
    fits: Callable[[], bool],
    expected: bool = True,
) -> None:
    """On all ranks: `load` the state, and keep it if it then `fits` the weights on each.

    Unless state is `expected`, what is there may be of any other job, and is passed over quietly.
    """
    if (group := group_of(compression)) is None:
        return
    try:
        load()
    except FileNotFoundError as error:
        reason = str(error)
    except ValueError as error:
        if expected:
            raise ValueError(f"{error} To resume without that state, delete {name}.") from error
        reason = str(error)
    else:
        if all(group.gather_json(__name__, fits())):
            return
        reason = OTHER_WEIGHTS
    compression._runtime.replace({}, {})
    if expected:
        compression._runtime.note_fresh_start(reason, warn=group.rank == 0)
