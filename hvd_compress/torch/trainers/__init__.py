"""What `attach` does for Hugging Face's `Trainer`, Accelerate, Lightning and Fabric."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from ...compressors import Compressor

#: The module here that serves each package's class.
_SERVED = {
    ("transformers", "Trainer"): "hugging_face",
    ("accelerate", "Accelerator"): "accelerator",
    ("lightning", "Trainer"): "lightning",
    ("pytorch_lightning", "Trainer"): "lightning",
    ("lightning", "Fabric"): "fabric",
    ("lightning_fabric", "Fabric"): "fabric",
}


def find(target: object) -> Callable[[Compressor, Any], None] | None:
    """The `attach` for this trainer, if it is one. No trainer's package is imported to find out."""
    for kind in type(target).__mro__:
        if name := _SERVED.get((kind.__module__.partition(".")[0], kind.__name__)):
            return importlib.import_module(f"{__name__}.{name}").attach
    return None
