"""What a compressor shares with the engines that front ends make from it."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

from ..codecs import Codec
from ..feedback import OptimizerTraits, advice, refuse_doubling
from ..kernels import Kernels, Native, default_threads
from ..options import Options
from ..state import Store
from ..stats import Ledger
from .transport import Transport
from .weights import Weights

OP_REFUSAL = (
    "compressed gradients can only be averaged or summed. Use op=hvd.Average or op=hvd.Sum, or "
    "for Adasum and the other ops, Horovod's own Compression."
)


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") != "0"


@dataclasses.dataclass(eq=False)
class Runtime:
    codec: Codec
    options: Options
    config: dict[str, Any]
    store: Store = dataclasses.field(default_factory=Store)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    weights: Weights = dataclasses.field(default_factory=Weights)
    #: Makes a transport to the ranks that this compressor trains with, or None outside them.
    connect: Callable[[], Transport | None] | None = None
    #: For front ends to keep their own things with the compressor.
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    _group: Any = None
    _advised: bool = False

    def join(self, group: Any, connect: Callable[[], Transport | None]) -> None:
        """Tie this compressor to one group of ranks, which is then the one that saves it."""
        if self.connect is not None and self._group != group:
            raise ValueError(
                "this compressor already serves another framework or process set; "
                "make one compressor for each"
            )
        self._group, self.connect = group, connect

    def host_kernels(self, transport: Transport) -> Kernels:
        return Native(self.options.threads or default_threads(transport.local_size))

    def check_optimizer(self, traits: OptimizerTraits, warn: bool) -> None:
        """Refuse a wrong pair, and warn once of a poor one."""
        refuse_doubling(self.options, traits)
        if warn and not self._advised and (text := advice(self.codec, self.options, traits)):
            self._advised = True
            warnings.warn(text, stacklevel=2)

    def require_rate(self, route: str, fix: str) -> None:
        """Refuse corrected feedback on a route that cannot see a learning rate."""
        if self.options.ef == "corrected":
            raise ValueError(f"ef='corrected' needs a learning rate, which {route} lacks; {fix}")
