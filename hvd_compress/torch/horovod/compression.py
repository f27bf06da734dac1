"""A replacement for `horovod.torch.Compression`."""

import horovod.torch as hvd

from ... import seams
from ...compressors import FP16
from ...horovod.suite import Suite, stand_in


class Compression(hvd.Compression, Suite):
    """Horovod's `none`, a faster `fp16`, and the suite: `Compression.topk(0.01)` and so on."""

    fp16 = stand_in(FP16, hvd.Compression.fp16)


seams.install()
