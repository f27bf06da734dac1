"""The Keras front end. Importing it lets Keras load models that were saved with compression."""

import importlib

from .. import seams
from .callback import CompressionCallback

__all__ = ["CompressionCallback"]

importlib.import_module("horovod._keras")
seams.install()
