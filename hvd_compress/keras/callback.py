"""The callback for `fit`."""

from __future__ import annotations

import os

import horovod.tensorflow as hvd
import tensorflow as tf

from ..compressors import Compressor, compressor_of, is_ours
from ..transport.horovod_tensorflow import connect
from .broadcast import broadcast, optimizers_of, shared_variables
from .distribution import build, inner_of
from .optimizer import distribution_of
from .state_files import StateFiles


class CompressionCallback(tf.keras.callbacks.Callback):
    """Broadcasts the first weights, logs the compression, and checks that gradients are reduced.

    List it before the callbacks that read the logs. Without `compression` it takes the one of the
    model's optimizer. With `path`, which may hold `{epoch}`, it saves the compressors' state after
    each epoch. One that has no state yet starts from that file, if it was saved with these weights.
    """

    def __init__(
        self, compression: Compressor | None = None, path: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        if compression is not None and not is_ours(compression):
            raise TypeError(
                f"compression must be a compressor such as OneBit(), not {compression!r}"
            )
        self._given, self._files = compression, StateFiles(path) if path else None
        self._supports_tf_logs = True  # Or Keras 2 would wait for the logs of every batch.

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        optimizer = next(filter(distribution_of, optimizers := optimizers_of(self.model)), None)
        distributions = list(filter(None, map(distribution_of, optimizers)))
        distribution = distribution_of(optimizer)
        self._process_set = distribution.process_set if distribution else hvd.global_process_set
        self._passes = distribution.settings.backward_passes_per_step if distribution else 1
        self._passes *= getattr(inner_of(optimizer), "gradient_accumulation_steps", None) or 1
        if self._given is not None:
            group = "tensorflow", self._process_set.process_set_id
            self._compression = compressor_of(self._given, group)
        elif distribution:
            self._compression = distribution.compression
        else:
            raise ValueError(_nothing_reduced("the model's optimizer has no compressor"))
        self._ledger = self._compression._runtime.ledger
        self._steps, self._idle_batches = self._ledger.steps, 0
        self._group = connect(self._process_set)
        for each in distributions:
            each.exchange  # noqa: B018  (Ties the compressor to its ranks, for `load`.)
        others = (each.compression for each in distributions)
        self._compressors = list(dict.fromkeys([self._compression, *others]))
        if distribution and self.model.built and optimizer is self.model.optimizer:
            build(self.model.optimizer, self.model.trainable_weights)
        if self._group:  # Only the first rank touches the files, so the others need no path.
            path = self._group.gather_json("hvd_compress.path", self._files and self._files.path)[0]
            self._files = StateFiles(path) if path else None
        self._restoring = True
        self._broadcast_count = self._broadcast(unless=None)

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._before = [compression.stats() for compression in self._compressors]
        if self._files and self._restoring:
            self._files.restore(self._compressors, self.model, epoch)
        self._restoring = False

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if not self._group:
            return
        self._idle_batches = 0 if self._ledger.steps > self._steps else self._idle_batches + 1
        self._steps = self._ledger.steps
        if self._idle_batches >= self._passes and self._group.size > 1:
            raise RuntimeError(
                _nothing_reduced("a step passed and this compressor reduced nothing")
            )
        if self._broadcast_count is not None:  # The first batch may have made more variables.
            self._broadcast(unless=self._broadcast_count)
            self._broadcast_count = None

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        stats = [each.stats(since) for each, since in zip(self._compressors, self._before)]
        if logs is not None:
            sent = sum(each.wire_bytes for each in stats)
            logs["compression_ratio"] = sum(s.dense_bytes for s in stats) / sent if sent else 1.0
            logs["compression_bytes"] = float(sent)
            logs["compression_error"] = max(each.relative_error for each in stats)
        if self._files:
            self._files.save(self._compressors, epoch + 1)

    def _broadcast(self, unless: int | None) -> int | None:
        """Give all ranks the first one's variables if they have as many, and say how many."""
        if not self._group:
            return None
        variables = shared_variables(self.model)
        counts = set(self._group.gather_json("hvd_compress.variables", len(variables)))
        if len(counts) > 1 and unless is not None:
            raise ValueError(f"ranks have different numbers of variables: {sorted(counts)}")
        if len(counts) > 1 or counts == {unless}:
            return -1
        broadcast(variables, self._process_set, self._process_set.ranks[0])
        return len(variables)


def _nothing_reduced(fault: str) -> str:
    return (
        f"{fault}, so each rank would train alone. Compile the model with "
        "hvd.DistributedOptimizer(optimizer, compression=compression), or load it with "
        "hvd.load_model(path, compression=compression), and give the callback that compressor."
    )
