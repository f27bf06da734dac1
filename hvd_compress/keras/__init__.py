"""The Keras front end. Importing it lets Keras load models that were saved with compression."""

import importlib

# Importing `tensorflow` may install our seam, which must find no module here half imported.
from .. import seams, tensorflow
from .callback import CompressionCallback

__all__ = ["CompressionCallback"]

importlib.import_module("horovod._keras")
seams.install()
