"""The names of what can be timed: the peers, and our codecs with their options."""

from __future__ import annotations

import difflib
import re

from ...compressors import Compressor, named
from ...config.registry import REGISTRY
from ..errors import CommandError

ALONE, DENSE = "alone", "hvd-none"
#: The first shards the model within each host, and exchanges nothing between hosts.
FSDP_ALONE, FSDP = "fsdp-alone", "fsdp"
_REPLICATED = (ALONE, DENSE, "hvd-fp16", "ddp", "ddp-fp16", "ddp-powersgd")
PEERS = (*_REPLICATED, FSDP_ALONE, FSDP)
#: Ahead of a codec, sends it through DDP or FSDP2 in place of Horovod.
_FRONT_END = re.compile(r"(?i)^(ddp|fsdp): *")
STEPS = [*_REPLICATED, "onebit", "quantize", "fp16", "powersgd", "topk,k=0.01"]
WITHOUT_HOROVOD = [method for method in STEPS if not method.startswith("hvd-")]
KERNELS = [
    *("fp16", "bf16", "onebit,rotate=false", "onebit", "sketch"),
    *("quantize,bits=2,rotate=true", "quantize,bits=4", "quantize,bits=8"),
    *("dithering", "dithering,partition=natural", "topk,k=0.01", "randomk,k=0.01", "powersgd"),
]
#: The layers and width of the models that both frameworks have.
STACKS = {"wide": (6, 2048), "deep": (150, 256), "small": (4, 1024)}
HELP = (
    "a codec with its options, such as onebit or topk,k=0.01,momentum=0.9; for steps also "
    f"ddp:CODEC, fsdp:CODEC and the peers {', '.join(PEERS)} ({ALONE} exchanges nothing, and "
    f"{FSDP_ALONE} nothing between hosts)"
)


def plain(typed: str) -> str:
    """A peer's name, or a front end's prefix, in any letter case and with either kind of dash."""
    if (name := typed.strip().lower().replace("_", "-")) in PEERS:
        return name
    return _FRONT_END.sub(lambda match: f"{match[1].lower()}:", typed.strip())


def is_distributed(method: str) -> bool:
    """Whether it always goes through `torch.distributed`."""
    return method.startswith(("ddp", FSDP))


def compressor(method: str) -> Compressor:
    return named(_FRONT_END.sub("", method))


def check(method: str, what: str) -> None:
    if what == "steps" and method in PEERS:
        return
    name = method.split(",")[0].lower()
    nearest = difflib.get_close_matches(name, [*PEERS, *REGISTRY], n=1, cutoff=0)[0]
    try:
        compressor(method)
    except (OSError, TypeError, ValueError) as error:
        cause = str(error)
        if nearest in PEERS and not _FRONT_END.match(method):
            cause = f"the nearest is the peer {nearest!r}, which is for steps and takes no options"
        raise CommandError(f"--methods {method}: {cause}. A method is {HELP}.") from error
