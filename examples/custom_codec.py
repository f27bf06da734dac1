"""A codec of your own gets feedback, buckets, both exchanges and checkpoints.

hvd.DistributedOptimizer(optimizer, compression=Compressor(Ternary(threshold=0.7)))
"""

import numpy as np

import hvd_compress
from hvd_compress import Codec, Compressor, Context


@hvd_compress.register
class Ternary(Codec):
    """One scale, then two bits a value: is it large, and is it negative?"""

    name = "ternary"
    exchanges = ("gather", "sharded")  # Its payloads cannot be summed.

    def __init__(self, threshold: float = 0.7) -> None:
        self.threshold = float(threshold)

    def packed_size(self, size: int, ctx: Context) -> int:
        return 4 + (2 * size + 7) // 8

    def pack(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        large = abs(x) > self.threshold * abs(x).mean()
        scale = np.float32([abs(x[large]).mean() if large.any() else 0])
        return np.concatenate([scale.view(np.uint8), np.packbits([large, x < 0])])

    def unpack(self, packed: np.ndarray, size: int, ctx: Context) -> np.ndarray:
        large, negative = np.unpackbits(packed[4:], count=2 * size).reshape(2, size)
        return packed[:4].view(np.float32) * large * np.where(negative, -1, 1)


if __name__ == "__main__":
    codec = Compressor(Ternary()).codec
    gradient = np.float32([0.1, -2, 3, 0.2])
    print(codec.decode(codec.encode(gradient), gradient.size))
