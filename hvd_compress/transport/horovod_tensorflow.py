"""Collectives through `horovod.tensorflow`, whose eager operations block and share one name.

A thread runs them in order while the caller codes. It lives for one step.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from horovod.common.exceptions import HorovodInternalError

from .batches import Batches
from .group import JOIN_REFUSAL, Collective, Group, is_elastic


def share(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's values, which must not be changed. `numpy()` would copy them."""
    return np.asarray(tensor._numpy())


class HorovodGroup(Group):
    ordered = has_link = True

    def __init__(self, process_set: hvd.ProcessSet) -> None:
        self.rank, self.size = process_set.rank(), process_set.size()
        self.local_size, self.elastic = hvd.local_size(), is_elastic()
        self._process_set = process_set
        self._batches = Batches(self.size, lambda data: share(self.allgather(data)))
        self._thread: threading.Thread | None = None
        self._last: futures.Future[np.ndarray] | None = None

    def start(self, collective: Collective) -> futures.Future[np.ndarray]:
        if self._thread is None:
            self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._thread = threading.Thread(
                target=self._serve, args=(self._queue,), name="hvd_compress", daemon=True
            )
            self._thread.start()
        self._last = futures.Future()
        self._queue.put((collective, self._last))
        return self._last

    def result(self, handle: futures.Future[np.ndarray]) -> np.ndarray:
        return handle.result()

    def release(self) -> None:
        thread, last, self._thread, self._last = self._thread, self._last, None, None
        if thread and last:
            self._queue.put(None)
            # A collective that never completes holds the thread until Horovod shuts down.
            thread.join(None if last.done() else 5)

    def expired(self) -> bool:
        return (self.rank, self.size) != (self._process_set.rank(), self._process_set.size())

    def run(self, collective: Collective) -> np.ndarray:
        """Only while nothing that was started is in flight."""
        if collective.roll_call:
            rows = collective.addends()
            return share(self._call(hvd.allreduce, rows, op=hvd.Sum)).view(np.uint8).ravel()
        if collective.kind == "allgather":
            return share(self.allgather(collective.data))
        if collective.splits:
            splits = np.array(collective.splits[0], np.int32)
            return share(self._call(hvd.alltoall, collective.spread(), splits=splits)[0])
        return share(self._call(hvd.alltoall, collective.data))

    def allgather(self, rows: np.ndarray | tf.Tensor) -> tf.Tensor:
        """Every rank's rows, however many each has."""
        return self._call(hvd.allgather, rows)

    def _call(
        self, operation: Callable[..., Any], data: np.ndarray | tf.Tensor, **how: object
    ) -> Any:
        try:
            return operation(tf.convert_to_tensor(data), process_set=self._process_set, **how)
        except tf.errors.OpError as error:
            if "with Join" in error.message:
                raise RuntimeError(JOIN_REFUSAL) from error
            if not isinstance(error, tf.errors.UnknownError):
                raise
            # A graph keeps only the text of this, and `hvd.elastic.run` looks for this word in it.
            raise HorovodInternalError(f"HorovodAllgather failed: {error.message}") from error

    def _serve(self, work: queue.SimpleQueue[Any]) -> None:
        unfinished: list[tuple[Collective, futures.Future[np.ndarray]]] = []
        released = False
        failure: BaseException | None = None
        while unfinished or not released:
            if not (unfinished and work.empty()):
                started = work.get()
                released = started is None
                unfinished += [] if released else [started]
            elif failure is not None:
                unfinished.pop(0)[1].set_exception(failure)
            else:
                try:
                    for received in self._advance([collective for collective, _ in unfinished]):
                        unfinished.pop(0)[1].set_result(received)
                except Exception as error:
                    failure = error

    def _advance(self, unfinished: list[Collective]) -> list[np.ndarray]:
        """Make one call of Horovod's, and give the results of those that it completes."""
        if self._batches.joins(unfinished[0]):
            return self._batches.advance(unfinished)
        return [self.run(unfinished[0])]


def connect(process_set: hvd.ProcessSet = hvd.global_process_set) -> HorovodGroup | None:
    return HorovodGroup(process_set) if process_set.included() else None
