"""The names of what can be timed: the peers, and our codecs with their options."""

from __future__ import annotations

import difflib
import re

from ...compressors import Compressor, named
from ...config.registry import REGISTRY
from ..errors import CommandError

ALONE, DENSE = "alone", "hvd-none"
PEERS = (ALONE, DENSE, "hvd-fp16", "ddp", "ddp-fp16", "ddp-powersgd")
#: Ahead of a codec, sends it through `ddp_hook` in place of Horovod.
HOOK = "ddp:"
STEPS = [*PEERS, "onebit", "quantize", "fp16", "powersgd", "topk,k=0.01"]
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
    f"{HOOK}CODEC and the peers {', '.join(PEERS)} ({ALONE} exchanges nothing)"
)


def plain(typed: str) -> str:
    """A peer's name, or the prefix for DDP, in any letter case and with either kind of dash."""
    if (name := typed.strip().lower().replace("_", "-")) in PEERS:
        return name
    return re.sub(rf"(?i)^{HOOK} *", HOOK, typed.strip())


def compressor(method: str) -> Compressor:
    return named(method.removeprefix(HOOK))


def check(method: str, what: str) -> None:
    if what == "steps" and method in PEERS:
        return
    name = method.split(",")[0].lower()
    nearest = difflib.get_close_matches(name, [*PEERS, *REGISTRY], n=1, cutoff=0)[0]
    try:
        compressor(method)
    except (OSError, TypeError, ValueError) as error:
        cause = str(error)
        if nearest in PEERS and not method.startswith(HOOK):
            cause = f"the nearest is the peer {nearest!r}, which is for steps and takes no options"
        raise CommandError(f"--methods {method}: {cause}. A method is {HELP}.") from error
