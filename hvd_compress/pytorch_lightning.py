"""The callback that a config can name, for a `Trainer` of the package `pytorch_lightning`."""

from pytorch_lightning import Callback

from .torch.trainers.named import LightningCallback


class CompressionCallback(LightningCallback, Callback):
    """Compresses the gradients, as `attach` does.

    Args:
        compression: A codec with its options, such as "sketch,ratio=100", or a config.
    """
