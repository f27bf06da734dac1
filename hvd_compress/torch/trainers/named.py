"""What the callbacks that a config can name have in common."""

from typing import Any, Union

from ...compressors import Compressor, named
from . import lightning
from .attachment import attached_to


class Named:
    def __init__(self, compression: Union[str, dict[str, Any], Compressor] = "onebit") -> None:
        self.compression = named(compression)

    def serves(self, trainer: object) -> bool:
        attachment = attached_to(trainer)
        return attachment is not None and attachment.compression is self.compression


class LightningCallback(Named):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not self.serves(trainer):
            lightning.attach(self.compression, trainer)
