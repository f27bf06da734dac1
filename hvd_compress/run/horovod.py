"""The calls by which a Horovod script starts to train. Each takes the original function first."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .. import seams
from ..compressors import Compressor
from ..policies.rules import OP_REFUSAL
from . import witness
from .job import Job, current


def distribute_in_torch(original: seams.Original, /, *args: Any, **kwargs: Any) -> Any:
    job, hvd = current(), sys.modules["horovod.torch"]
    given = seams.arguments(original, *args, **kwargs)
    if _is_open(job, hvd, given) and not job.dense:
        given["compression"] = job.compressor()
    return original(**given)


def distribute_in_tensorflow(original: seams.Original, /, *args: Any, **kwargs: Any) -> Any:
    """On Keras 3 Horovod's own code reduces nothing, so there even a dense run needs ours."""
    job, hvd = current(), sys.modules["horovod.tensorflow"]
    keras, given = sys.modules["tensorflow"].keras, seams.arguments(original, *args, **kwargs)
    _begin_training(keras.callbacks.CallbackList)
    if _is_open(job, hvd, given) and (not job.dense or hasattr(keras, "ops")):
        ranks = given.get("process_set", hvd.global_process_set).process_set_id
        given["compression"] = _for_tapes(job, ranks) if "gradtape" in given else job.compressor()
    return original(**given)


def _is_open(job: Job, hvd: Any, given: dict[str, Any]) -> bool:
    """Whether the script has left the choice to us."""
    compression = given["compression"]
    if isinstance(compression, Compressor):
        return False
    if not issubclass(kind := _class_of(compression), hvd.Compression.none):
        job.keep_own(kind.__name__)
        return False
    if given.get("op", hvd.Average) not in (hvd.Average, hvd.Sum):
        job.pass_over(OP_REFUSAL)
        return False
    return True


def _class_of(compression: object) -> type:
    return compression if isinstance(compression, type) else type(compression)


@functools.cache
def _for_tapes(job: Job, process_set: int) -> Compressor:
    """A loop makes a new tape in each step, and its residuals must outlast that."""
    return job.compressor()


@functools.cache
def _begin_training(callbacks: type) -> None:
    """Time Keras's steps. A loop with a tape shows none, so the witness is dismissed here."""
    witness.dismiss()

    @seams.wrap(callbacks, "on_train_batch_end", "batch")
    def end_batch(original: seams.Original, /, *args: object, **kwargs: object) -> None:
        current().note_step(None)
        original(*args, **kwargs)
