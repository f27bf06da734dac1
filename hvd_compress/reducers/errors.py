"""Measures a codec's error for `stats()`: in the encoder if it can, else on copies."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..codecs import Bucket, Codec
from ..codecs.kernel import KernelCodec
from ..kernels import FLOATS, Array, Kernels, Squares, Table

# About this many values are copied at a time.
_BATCH_VALUES = 1 << 20


def square(kernels: Kernels, x: Array) -> Array:
    """The squared norm. Unlike a dot product, this starts no BLAS threads."""
    return kernels.xp.einsum("i,i", x, x)


def encode_sampling(codec: Codec, bucket: Bucket, payload: Array) -> dict[int, Squares]:
    """Encode the bucket, and give the squares for the first piece of each tensor."""
    kernels, table = bucket.kernels, bucket.table
    rows = np.flatnonzero(table.pieces["offset"] == 0)
    if isinstance(codec, KernelCodec) and kernels.measures(codec.traits.format):
        measured = kernels.encode_and_measure(codec.traits.format, table, payload)
        return {table.indices[row]: measured[row] for row in rows}
    batches = np.cumsum(table.pieces["size"][rows]) // _BATCH_VALUES
    squares: dict[int, Squares] = {}
    for batch in np.unique(batches):
        squares.update(_sample(codec, bucket, rows[batches == batch]))
    codec.encode_bucket(bucket, payload)
    return squares


def _sample(codec: Codec, bucket: Bucket, rows: np.ndarray) -> Iterator[tuple[int, Squares]]:
    kernels, pieces = bucket.kernels, bucket.table.pieces[rows]
    pieces["start"] -= pieces["start"][0]
    chosen = Table(bucket.table.tensors, pieces)
    offered = _offered(kernels, chosen)
    trial = Bucket(kernels, chosen.scratch(kernels), [bucket.contexts[row] for row in rows])
    copies = [trial.table.part("mean", row) for row in range(len(rows))]
    pairs = [(copy, x) for copy, x in zip(copies, offered) if copy is not None]
    for copy, x in pairs:
        copy[:] = x
    payload = kernels.zeros(chosen.payload_bytes, "uint8")
    codec.encode_bucket(trial, payload)
    codec.decode_bucket(trial, payload[None])
    for index, (sent, x) in zip(chosen.indices, pairs):
        sent -= x
        yield index, (square(kernels, sent), square(kernels, x))


def _offered(kernels: Kernels, table: Table) -> list[Array]:
    """Each piece's gradient, with momentum and the released share of the residual."""
    tensors, floats = table.tensors, table.pieces.copy()
    floats["length"], floats["width"] = 4 * floats["size"], 0
    floats["start"] = np.cumsum(floats["length"]) - floats["length"]
    values = kernels.empty(int(floats["size"].sum()))
    unfed = Table(tensors.without("residual"), floats)
    kernels.encode(FLOATS, unfed, kernels.bitcast(values, "uint8"))
    offered = [values[start // 4 :][:size] for start, size in floats[["start", "size"]].tolist()]
    for row, (index, x) in enumerate(zip(table.indices, offered)):
        if (residual := table.part("residual", row)) is not None:
            x += residual * (tensors.feedback_rate * float(tensors.rows["residual_scale"][index]))
    return offered
