"""The TensorFlow front end. Importing it imports `horovod.tensorflow`."""

import horovod.tensorflow as hvd

from .. import seams
from ..codecs import ExactCodec
from ..compressors import FP16, Compressor
from ..horovod.suite import Suite, stand_in

__all__ = ["Compression"]


class Compression(hvd.Compression, Suite):
    """`none` and `fp16` that also work on Keras 3, and the suite: `Compression.topk(0.01)`."""

    none = stand_in(lambda **options: Compressor(ExactCodec(), **options), hvd.Compression.none)
    fp16 = stand_in(FP16, hvd.Compression.fp16)


seams.install()
