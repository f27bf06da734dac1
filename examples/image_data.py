"""The examples' data: scikit-learn's digits, or Fashion-MNIST from a folder."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def load(folder: Path | None = None) -> tuple[Split, Split]:
    """The training and the test split, as flat float32 images in [0, 1] and int64 labels."""
    if folder is not None:
        return _fashion(folder, "train"), _fashion(folder, "t10k")
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order].astype(np.int64)
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def shard(split: Split, rank: int, ranks: int) -> Split:
    """One rank's examples. All ranks get as many, so that all take the same number of steps."""
    images, labels = split
    usable = len(labels) // ranks * ranks
    return images[rank:usable:ranks], labels[rank:usable:ranks]


def _fashion(folder: Path, prefix: str) -> Split:
    images = _read(folder / f"{prefix}-images-idx3-ubyte", header=16).reshape(-1, 28 * 28)
    labels = _read(folder / f"{prefix}-labels-idx1-ubyte", header=8)
    return images.astype(np.float32) / 255, labels.astype(np.int64)


def _read(path: Path, header: int) -> np.ndarray:
    packed = path.with_name(path.name + ".gz")
    if not (path.exists() or packed.exists()):
        raise SystemExit(
            f"{packed} is missing. Give the folder that holds Fashion-MNIST's four files; "
            "Debian's dataset-fashion-mnist puts them in /usr/share/datasets/fashion-mnist."
        )
    data = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    return np.frombuffer(data, np.uint8, offset=header)
